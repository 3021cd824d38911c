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
const OWN_BLOCKS = ["assistant", "reasoning", "call"];
const SEVERAL_AGENTS = RUNS.some((run) => distinct(run.episodes.map((one) => one.agent).filter(Boolean)).length > 1);

function showPairs(section) {
  if (!RUNS.some((run) => run.pairs.length)) {
    document.querySelector("nav a[href='#pairs']").remove();
    return section.remove();
  }
  const [run, environment, search] = [runMenu(), menu([]), input("search", "Any text")];
  run.value = RUNS.findIndex((one) => one.pairs.length);
  const change = menu([[1, "Higher after"], [0, "The same"], [-1, "Lower after"]], "Any");
  const [position, view, note] = [el("span.position"), el("div.pair"), el("p.note")];
  let [found, at] = [[], 0];
  const move = (by) => {
    at += by;
    previous.disabled = at <= 0;
    next.disabled = at >= found.length - 1;
    fill(position, found.length ? `${at + 1} of ${figure(found.length)}` : "0 of 0");
    fill(view, found.length ? pairView(found[at]) : el("p.absent", "No task here matches these filters."));
  };
  const [previous, next] = [button(".previous", () => move(-1), "Previous"), button(".next", () => move(1), "Next")];
  const filters = el(
    "div.filters",
    SEVERAL && field("Run", "run", run),
    distinct(RUNS.flatMap(environmentsOf)).length > 1 && field("Environment", "environment", environment),
    field("Reward", "change", change),
    field("Search", "search", search),
    el("div.stepper", position, previous, next),
  );
  filters.oninput = () => {
    const { pairs, sampling } = RUNS[run.value];
    setChoices(environment, distinct(pairs.map((pair) => pair.after.environment)).sort(), "All");
    found = pairs.filter(
      ({ before, after }) =>
        allows(environment, after.environment) &&
        allows(change, Math.sign(after.mean - before.mean)) &&
        (mentions(before, search.value) || mentions(after, search.value)),
    );
    fill(note, sampling.pairs);
    move(-at);
  };
  add(section, filters, view, note);
  filters.oninput();
}

function pairView({ before, after }) {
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
    side("Before", before),
    side("After", after),
  ];
}

function showEpisodes(section) {
  if (!RUNS.some((run) => run.episodes.length)) return add(section, el("p.note", RUNS[0].sampling.episodes));
  const [run, step, phase, environment, stop] = [runMenu(), menu([]), menu([]), menu([]), menu([])];
  const [least, most, search] = [input("number", "Least"), input("number", "Most"), input("search", "Any text")];
  const order = menu([["lowest", "Lowest reward"], ["highest", "Highest reward"]], "Latest step");
  const [list, view, position, note] = [el("div.list"), el("div.episode"), el("span.position"), el("p.note")];
  const open = (row, episode) => {
    list.querySelector("[aria-current]")?.removeAttribute("aria-current");
    row.setAttribute("aria-current", "true");
    fill(view, episodeView(episode)).scrollTop = 0;
  };
  const extend = (found) => {
    list.querySelector(".more")?.remove();
    for (const episode of found.slice(0, PAGE)) {
      add(list, button(".row", (event) => open(event.currentTarget, episode), summary(episode)));
    }
    if (found.length > PAGE) add(list, button(".more", () => extend(found.slice(PAGE)), "Show more"));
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
  filters.oninput = () => {
    const { episodes, sampling } = RUNS[run.value];
    const values = (name) => distinct(episodes.map((episode) => episode[name]));
    setChoices(step, values("step"), "All");
    setChoices(phase, values("phase").map((name) => [name, PHASE_NAMES[name]]), "All");
    setChoices(environment, values("environment").sort(), "All");
    setChoices(stop, values("stop").sort(), "All");
    const found = episodes.filter(
      (episode) =>
        [step, phase, environment, stop].every((select) => allows(select, episode[select.name])) &&
        (least.value === "" || (episode.reward !== null && episode.reward >= least.valueAsNumber)) &&
        (most.value === "" || (episode.reward !== null && episode.reward <= most.valueAsNumber)) &&
        mentions(episode, search.value),
    );
    const sign = { lowest: 1, highest: -1 }[order.value];
    const byReward = (a, b) => (a.reward === null) - (b.reward === null) || sign * (a.reward - b.reward);
    found.sort(sign ? byReward : (a, b) => b.step - a.step);
    fill(position, `${figure(found.length)} of ${count(episodes.length, "episode")} match. `);
    fill(note, position, sampling.episodes);
    fill(list).scrollTop = 0;
    extend(found);
    if (found.length) open(list.firstChild, found[0]);
    else fill(view, el("p.absent", "No episode here matches these filters."));
  };
  add(section, filters, el("div.browser", list, view), note);
  filters.oninput();
}

function allows(select, value) {
  return select.value === "" || select.value === String(value);
}

function mentions(episode, words) {
  const wanted = words.toLowerCase();
  const holds = (text) => text?.toLowerCase().includes(wanted);
  return !wanted || holds(episode.task) || episode.blocks.some((block) => [block.text, block.end, block.name].some(holds));
}

function summary(episode) {
  const last = episode.blocks.findLast((block) => block.kind === "error" || (OWN_BLOCKS.includes(block.kind) && block.text));
  const about = [`Step ${episode.step}`, PHASE_NAMES[episode.phase].toLowerCase(), episode.stop !== "stop" && episode.stop];
  return [
    el("span.small", about.filter(Boolean).join(" · ")),
    episode.reward === null ? el("b.worse", "failed") : el("b", figure(episode.reward)),
    el("span.excerpt", last?.text.slice(0, 120).trim() || "(no reply)"),
  ];
}

function identity({ environment, task, agent }) {
  const parts = [environment, `task ${task}`, SEVERAL_AGENTS && agent && `agent ${agent}`];
  return parts.map((part) => part && el("span", part));
}

function episodeView(episode) {
  const { reward } = episode;
  const score = reward === null ? el("b.worse", "failed, so it has no reward") : ["reward ", el("b", figure(reward))];
  return [
    el("h3", `${PHASE_NAMES[episode.phase]}, step ${episode.step}`, el("span.score", score)),
    el("p.facts", identity(episode), el("span", `sample ${episode.sample}`)),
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
  const rest = cut && [el("p.cut", `${count(cut, "character")} left out`), lines(end)];
  const body = el("div.text", text ? [lines(text), rest] : el("p.cut", "empty"));
  name = [name, cut && "(shortened)"].filter(Boolean).join(" ");
  return el(`div.block.${kind}`, el("h4", BLOCK_NAMES[kind], name && el("code", name)), body);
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
