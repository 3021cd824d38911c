// The episode browser, and the same task before and after.

const PAGE = 50;
const PHASE_NAMES = { train: "Training", eval: "Held out", scout: "Scouting" };
const BLOCK_NAMES = {
  system: "System",
  user: "Environment",
  assistant: "Model",
  reasoning: "Model, reasoning",
  call: "Tool call",
  tool: "Tool result",
  retried: "An earlier attempt failed",
  error: "Failure",
  traceback: "Traceback",
};
const GONE = "The address names something that this page does not hold. It may have been written again since.";
const LIST_KEYS = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };
const IMAGE_LABEL = /\[image (\d+x\d+) ([0-9a-f]{32})\]/g;
const OWN_BLOCKS = ["assistant", "reasoning", "call"];
const SEVERAL_AGENTS = RUNS.some((run) => distinct(run.episodes.map((one) => one.agent).filter(Boolean)).length > 1);

function showPairs(section) {
  if (!RUNS.some((run) => run.pairs.length)) {
    document.querySelector("nav a[href='#pairs']").remove();
    return section.remove();
  }
  const [run, environment, search] = [runMenu(), menu([]), input("search", "Any text")];
  const change = menu([[1, "Higher after"], [0, "The same"], [-1, "Lower after"]], "Any");
  const [position, view, note] = [el("span.position"), el("div.pair"), el("p.note")];
  const firstRun = String(RUNS.findIndex((one) => one.pairs.length));
  let [found, at, picked] = [[], 0, false];
  const show = (absent = "No task here matches these filters.") => {
    previous.disabled = at <= 0;
    next.disabled = at >= found.length - 1;
    fill(position, `${figure(found.length && at + 1)} of ${figure(found.length)}`);
    fill(view, found[at] ? pairView(found[at], RUNS[run.value]) : el("p.absent", absent));
  };
  const move = (by) => {
    [at, picked] = [at + by, true];
    show();
    remember("pairs");
  };
  const [previous, next] = [button(".previous", () => move(-1), "Previous"), button(".next", () => move(1), "Next")];
  const fields = [
    field("Run", "run", run),
    field("Environment", "environment", environment),
    field("Reward", "change", change),
    field("Search", "search", search),
  ];
  const needed = [SEVERAL, distinct(RUNS.flatMap(environmentsOf)).length > 1, true, true];
  const refresh = (wanted) => {
    restore(wanted && { run: firstRun, ...wanted }, run);
    const { pairs, sampling, left_out: lost } = RUNS[run.value];
    setChoices(environment, distinct(pairs.map((pair) => pair.after.environment)).sort(), "All");
    restore(wanted, environment, change, search);
    const chosen = (name, sign) => allows(environment, name) && allows(change, sign);
    const words = searched(search);
    found = pairs.filter(
      (pair) => chosen(pair.after.environment, pair.change) && (mentions(pair.before, words) || mentions(pair.after, words)),
    );
    picked = Boolean(wanted?.open);
    at = picked ? found.findIndex((pair) => taskKey(pair.after) === wanted.open) : 0;
    const missing = total(lost.pairs.filter((part) => chosen(part.environment, part.change)));
    fill(note, missing > 0 && el("b", `${count(missing, "more task")} ${words ? "may match" : "would match"}. `), sampling.pairs);
    show(at < 0 ? GONE : undefined);
  };
  const stepper = el("div.stepper", position, previous, next);
  add(section, el("div.filters", fields.filter((_, index) => needed[index]), stepper), view, note);
  addressed("pairs", [run, environment, change, search], refresh, () => ({
    run: run.value === firstRun ? "" : run.value,
    open: picked && found[at] ? taskKey(found[at].after) : "",
  }));
}

function pairView({ before, after }, run) {
  // What both were told before the model first spoke is shown once.
  let shared = 0;
  const same = (one, other) => one && !OWN_BLOCKS.includes(one.kind) && JSON.stringify(one) === JSON.stringify(other);
  while (same(before.blocks[shared], after.blocks[shared])) shared += 1;
  const side = (title, episode) =>
    el(
      "div.side",
      el("h3", title, el("span.score", "reward ", el("b", figure(episode.reward)))),
      episode.tries > 1 && el("p.small", `The first of ${episode.tries} tries, whose mean is ${figure(episode.mean)}.`),
      episode.blocks.slice(shared).map(blockView),
      details(episode),
    );
  return [
    el("div.opening", el("p.facts", identity(after)), before.blocks.slice(0, shared).map(blockView)),
    side(run.warmed ? "Before RL, after the warm start" : "Before", before),
    side("After", after),
  ];
}

function showEpisodes(section) {
  if (!RUNS.some((run) => run.episodes.length)) return add(section, el("p.note", RUNS[0].sampling.episodes));
  const [run, step, phase, environment, stop] = [runMenu(), menu([]), menu([]), menu([]), menu([])];
  const [least, most, search] = [input("number", "Least"), input("number", "Most"), input("search", "Any text")];
  const order = menu([["lowest", "Lowest reward"], ["highest", "Highest reward"]], "Latest step");
  const [list, view, position, note] = [el("div.list"), el("div.episode"), el("span.position"), el("p.note")];
  const controls = [run, step, phase, environment, least, most, stop, search, order];
  const more = button(".more", () => extend(list.querySelectorAll(".row").length + PAGE), "Show more");
  let [found, at, picked] = [[], 0, false];
  const extend = (length) => {
    more.remove();
    for (let place = list.children.length; place < Math.min(length, found.length); place += 1) {
      const row = button(".row", () => pick(place), summary(found[place], RUNS[run.value]));
      add(list, Object.assign(row, { tabIndex: -1 }));
    }
    if (list.children.length < found.length) add(list, Object.assign(more, { tabIndex: -1 }));
  };
  // The list is one stop for the Tab key, and the arrow keys move within it.
  const open = (place) => {
    extend(PAGE * Math.ceil((place + 1) / PAGE));
    const [last, row] = [list.querySelector("[aria-current]"), list.children[(at = place)]];
    if (last) Object.assign(last, { tabIndex: -1 }).removeAttribute("aria-current");
    Object.assign(row, { tabIndex: 0 }).setAttribute("aria-current", "true");
    const lowest = row.offsetTop + row.offsetHeight - list.clientHeight;
    list.scrollTop = Math.min(Math.max(list.scrollTop, lowest), row.offsetTop);
    fill(view, episodeView(found[place], run.value)).scrollTop = 0;
  };
  const pick = (place, source) => {
    open(place);
    picked = true;
    list.children[place].focus({ preventScroll: true });
    remember("episodes", source);
  };
  list.onkeydown = (event) => {
    if (!(event.key in LIST_KEYS) || event.altKey || event.metaKey || !found.length) return;
    event.preventDefault();
    const rows = list.querySelectorAll(".row").length;
    pick(Math.min(Math.max(at + LIST_KEYS[event.key], 0), rows, found.length - 1), list);
  };
  const filters = el(
    "div.filters",
    SEVERAL && field("Run", "run", run),
    field("Step", "step", step),
    field("Phase", "phase", phase),
    field("Environment", "environment", environment),
    field("Reward from", "least", least),
    field("to", "most", most),
    field("Stop reason", "stop", stop),
    field("Search", "search", search),
    field("Order", "order", order),
  );
  // Whether some reward from `low` to `high` is in the range, as it is or as the page rounds it.
  const inRange = (low, high) =>
    (least.value === "" || (high !== null && Math.max(high, rounded(high)) >= least.valueAsNumber)) &&
    (most.value === "" || (low !== null && Math.min(low, rounded(low)) <= most.valueAsNumber));
  const refresh = (wanted) => {
    restore(wanted, run);
    const { episodes, sampling, left_out: lost } = RUNS[run.value];
    const values = (name) => distinct(episodes.map((episode) => episode[name]));
    setChoices(step, values("step"), "All");
    setChoices(phase, values("phase").map((name) => [name, PHASE_NAMES[name]]), "All");
    setChoices(environment, values("environment").sort(), "All");
    setChoices(stop, values("stop").sort(), "All");
    restore(wanted, ...controls);
    found = episodes.filter(
      (episode) =>
        [step, phase, environment, stop].every((select) => allows(select, episode[select.name])) &&
        inRange(episode.reward, episode.reward) &&
        mentions(episode, searched(search)),
    );
    const sign = { lowest: 1, highest: -1 }[order.value];
    const byReward = (a, b) => (a.reward === null) - (b.reward === null) || sign * (a.reward - b.reward);
    found.sort(sign ? byReward : (a, b) => b.step - a.step);
    const chosen = (part) => allows(step, part.step) && allows(phase, part.phase) && inRange(part.least, part.most);
    const steps = Object.entries(lost.steps).filter(([name]) => step.value === "" && allows(phase, name));
    const missing = [
      [total(lost.episodes.filter(chosen)), "more episode"],
      [total(steps.map(([, amount]) => ({ count: amount }))), "whole step"],
    ].flatMap(([amount, noun]) => (amount ? count(amount, noun) : []));
    fill(position, `${figure(found.length)} of ${count(episodes.length, "episode")} match. `);
    fill(note, position, missing.length > 0 && el("b", `Left out, and may match: ${missing.join(" and ")}. `), sampling.episodes);
    fill(list).scrollTop = 0;
    const place = wanted?.open ? found.findIndex((episode) => episodeKey(episode) === wanted.open) : 0;
    picked = Boolean(wanted?.open) && place >= 0;
    if (found.length) open(Math.max(place, 0));
    else fill(view, el("p.absent", "No episode here matches these filters."));
    if (place < 0) fill(view, el("p.absent", GONE));
  };
  add(section, filters, el("div.browser", list, Object.assign(view, { tabIndex: 0 })), note);
  Object.assign(list, { ariaLabel: "Episodes. The arrow keys move between them.", role: "group" });
  addressed("episodes", [Object.assign(run, { name: "run" }), ...controls.slice(1)], refresh, () => ({
    run: run.value === "0" ? "" : run.value,
    open: picked ? episodeKey(found[at]) : "",
  }));
}

function episodeKey({ phase, step, row }) {
  return `${phase}-${step}-${row}`;
}

function taskKey({ environment, task, agent }) {
  return [environment, task, agent].join("~");
}

function total(parts) {
  return parts.reduce((sum, part) => sum + part.count, 0);
}

function rounded(value) {
  return Number(figure(value).replace("−", "-").replaceAll(",", ""));
}

function allows(select, value) {
  return select.value === "" || select.value === String(value);
}

function mentions(episode, wanted) {
  const holds = (text) => text?.toLowerCase().includes(wanted);
  return !wanted || holds(episode.task) || episode.blocks.some((block) => [block.text, block.end, block.name].some(holds));
}

function summary(episode, run) {
  const about = [`Step ${episode.step}`, PHASE_NAMES[episode.phase].toLowerCase(), `task ${episode.task.slice(0, 6)}`];
  const failure = episode.blocks.find((block) => block.kind === "error");
  const said = episode.blocks.filter((block) => ["assistant", "call"].includes(block.kind) && block.text);
  const replies = failure ? [failure] : said.length ? said : episode.blocks.filter((block) => block.kind === "reasoning");
  const texts = replies.map(({ kind, name, text }) => (kind === "call" ? `${name ?? ""}${text}` : text));
  const remarks = [SEVERAL_AGENTS && episode.agent, episode.turns > 1 && `${episode.turns} turns`, episode.stop !== "stop" && episode.stop];
  const prompt = oneLine(question(episode).slice(preamble(run, episode.environment)));
  return [
    el("span.small", [...about, ...remarks].filter(Boolean).join(" · ")),
    episode.reward === null ? el("b.worse", "failed") : el("b", figure(episode.reward)),
    prompt && el("span.excerpt.was", prompt),
    el("span.excerpt", oneLine(texts.map((text) => text.slice(0, 120)).join(" › ")) || "(no reply)"),
  ];
}

function oneLine(text) {
  return text.slice(0, 400).replace(IMAGE_LABEL, " [image] ").replace(/\s+/g, " ").trim().slice(0, 120);
}

function question({ blocks }) {
  return blocks.find((block) => block.kind === "user")?.text ?? "";
}

// How many characters of whole words all the environment's prompts begin with. They tell no two rows apart.
function preamble(run, environment) {
  run.preambles ??= new Map();
  if (!run.preambles.has(environment)) {
    const texts = run.episodes.filter((one) => one.environment === environment).map(question).filter(Boolean).sort();
    const [first = "", last = ""] = [texts[0], texts.at(-1)];
    let length = 0;
    while (length < first.length && first[length] === last[length]) length += 1;
    while (length > 0 && length < first.length && /\S/.test(first[length - 1])) length -= 1;
    run.preambles.set(environment, length);
  }
  return run.preambles.get(environment);
}

function identity({ environment, task, agent }) {
  const parts = [environment, `task ${task}`, SEVERAL_AGENTS && agent && `agent ${agent}`];
  return parts.map((part) => part && el("span", part));
}

function episodeView(episode, run) {
  const { reward, environment, task } = episode;
  const paired = RUNS[run].pairs.some((pair) => taskKey(pair.after) === taskKey(episode));
  const same = RUNS[run].episodes.filter((other) => other.task === task && other.environment === environment);
  const links = [
    paired && button(".link", () => goTo("pairs", { run, open: taskKey(episode) }), "This task before and after training"),
    same.length > 1 &&
      button(
        ".link",
        () => goTo("episodes", { run, environment, search: task, open: episodeKey(episode) }),
        `All ${figure(same.length)} episodes of this task`,
      ),
  ];
  const score = reward === null ? el("b.worse", "failed, so it has no reward") : ["reward ", el("b", figure(reward))];
  return [
    el("h3", `${PHASE_NAMES[episode.phase]}, step ${episode.step}`, el("span.score", score)),
    el("p.facts", identity(episode), el("span", `sample ${episode.sample}`)),
    el("p.links", links),
    episode.blocks.map(blockView),
    details(episode),
  ];
}

function details({ stop, turns, tokens, metrics }) {
  const numbers = [["turns", turns], ["tokens", tokens]].filter(([, value]) => value !== null);
  const pairs = [["stop reason", stop], ...[...numbers, ...metrics].map(([name, value]) => [name, figure(value)])];
  return el("p.chips", pairs.map(([name, value]) => el("span", name, " ", el("b", value))));
}

function blockView({ kind, name, text, cut, end }) {
  if (kind === "gap") return el("p.cut", `${count(cut, "message")} left out`);
  const rest = cut && [el("p.cut", `${count(cut, "character")} left out`), withPictures(end)];
  const body = el("div.text", text ? [withPictures(text), rest] : el("p.cut", "empty"));
  name = [name, cut && "(shortened)"].filter(Boolean).join(" ");
  return el(`div.block.${kind}`, el("h4", BLOCK_NAMES[kind], name && el("code", name)), body);
}

// Splitting puts each label's size and digest after the text before it.
function withPictures(text) {
  const parts = text.split(IMAGE_LABEL);
  return parts.map((part, place) => {
    if (place % 3 === 0) return part && lines(part);
    if (place % 3 === 2) return null;
    const digest = parts[place + 1];
    const src = RUNS.map((run) => run.pictures[digest]).find(Boolean);
    if (!src) return el("p.cut", `An image of ${part} pixels is left out. Look for ${digest} in the run's images/.`);
    return Object.assign(el("img.picture"), { src, alt: `An image of ${part} pixels` });
  });
}

// Three or more lines of one length are a board, which scrolls sideways where other text would wrap.
function lines(text) {
  const runs = [];
  for (const line of text.split("\n")) {
    const width = [...line].length;
    if (width && runs.at(-1)?.width === width) runs.at(-1).rows.push(line);
    else runs.push({ width, rows: [line] });
  }
  const parts = [];
  for (const { rows } of runs) {
    const board = rows.length >= 3;
    if (!board && parts.at(-1)?.board === false) parts.at(-1).rows.push(...rows);
    else parts.push({ board, rows });
  }
  return parts.map(({ board, rows }) => el(board ? "pre.board" : "pre", `${rows.join("\n")}\n`));
}
