// The top of the page: whether the model learned.

const STATUSES = {
  finished: ["Finished", ""],
  running: ["Running", "The run was still going when this page was written."],
  interrupted: ["Interrupted", "The run was stopped before its end."],
  failed: ["Failed", "The run ended with an error. Its logs/ folder has more."],
  dead: ["Died", "The run never recorded an end, and no process on this machine holds its folder."],
  unknown: ["No status", "The run has not recorded whether it ended."],
};
const VERDICTS = {
  better: "Improved",
  worse: "Got worse",
  noise: "Could be noise",
  same: "No change",
  unknown: "No before and after",
};

function showAnswer(section) {
  const rows = RUNS.flatMap((run) => run.answers.map((answer) => ({ run, answer })));
  add(section, SEVERAL ? null : facts(RUNS[0]), el("h1", DATA.headline));
  if (SEVERAL) add(section, comparisonView(DATA.comparison), el("h3.group", "Each run, before and after training"));
  if (rows.length === 1) add(section, el("p.sentence", rows[0].answer.sentence), tiles(rows[0].answer));
  else add(section, results(rows));
  for (const kind of ["best", "overlap"]) {
    for (const text of distinct(RUNS.map((run) => run[kind])).filter(Boolean)) {
      const names = RUNS.filter((run) => run[kind] === text).map((run) => run.name);
      add(section, el("p.note", SEVERAL && `${names.length < RUNS.length ? names.join(", ") : "Each run"}: `, text));
    }
  }
  const warnings = RUNS.flatMap((run) =>
    [STATUSES[run.status][1], ...run.warnings].filter(Boolean).map((text) => el("li", SEVERAL && `${run.name}: `, text)),
  );
  add(section, warnings.length > 0 && el("ul.warnings", warnings));
}

function badge(run) {
  return el(`span.badge.${run.status}`, STATUSES[run.status][0]);
}

function facts(run) {
  const [environments, { episodes, failed }] = [environmentsOf(run), run.totals];
  const parts = [
    environments.length > 3 ? count(environments.length, "environment") : environments.join(", "),
    run.model,
    count(run.steps, "step"),
    count(episodes, "training episode") + (failed ? ` (${figure(failed)} failed)` : ""),
  ];
  return el("p.facts", badge(run), parts.filter(Boolean).map((part) => el("span", part)));
}

function environmentsOf(run) {
  return distinct([...run.answers, ...run.episodes].map((one) => one.environment).filter(Boolean)).sort();
}

function tiles({ reward, success }) {
  if (!reward) return null;
  const tile = (title, figures, unit) =>
    el(
      "div.tile",
      el("h3", title),
      el("p.large", el("span.was", figures.before), el("span.arrow", " → "), figures.after),
      el("p.small", el(`b.${figures.verdict}`, figures.change, unit), figures.interval && ` (${figures.interval})`),
      intervalBar(figures, reachOf([figures])),
    );
  const same = reward.tasks - reward.better - reward.worse;
  const shares = [["better", reward.better], ["same", same], ["worse", reward.worse]];
  return el(
    "div.tiles",
    tile("Held-out reward", reward, ""),
    success && tile("Success", success, " points"),
    el(
      "div.tile",
      el("h3", "Tasks that scored higher"),
      el("p.large", figure(reward.better), el("span.was", ` of ${figure(reward.tasks)}`)),
      el("p.small", `${figure(same)} the same, ${figure(reward.worse)} lower`),
      el("div.shares", shares.map(([kind, amount]) => amount > 0 && styled(el(`i.${kind}`), { flexGrow: amount }))),
    ),
  );
}

// The ends of an axis that holds zero and every interval.
function reachOf(all) {
  const ends = [0, ...all.flatMap((figures) => figures.range).filter((end) => end !== null)];
  const [least, most] = [Math.min(...ends), Math.max(...ends)];
  const margin = (most - least) * 0.06 || 1;
  return [least - margin, most + margin];
}

function intervalBar({ range: [low, mean, high], verdict }, [least, most]) {
  const place = (value) => `${(100 * (value - least)) / (most - least)}%`;
  const bar = el(
    `div.interval.${verdict}`,
    styled(el("i.zero"), { left: place(0) }),
    low !== null && styled(el("i.span"), { left: place(low), width: place(least + high - low) }),
    styled(el("i.point"), { left: place(mean) }),
  );
  return Object.assign(bar, { title: "The change and its 95% interval. The tick is zero." });
}

function results(rows) {
  const about = ({ environment, agent }) => [environment, agent].filter(Boolean).join(", ");
  const named = distinct(rows.map(({ answer }) => about(answer))).length > 1;
  const bar = (answer) => {
    const figures = answer.reward;
    // Runs share an axis where they share an environment.
    const alike = rows.map((row) => row.answer).filter((other) => other.reward && about(other) === about(answer));
    const words = el("p.small", figures.change, figures.interval && ` (${figures.interval})`);
    return [intervalBar(figures, reachOf(alike.map((other) => other.reward))), words];
  };
  const result = ({ run, answer }) => {
    const { reward, success, verdict } = answer;
    const who = [SEVERAL && runLabel(run), named && el("span.run", about(answer))];
    return el(
      "div.result",
      el("div.who", who, el(`b.${verdict}`, VERDICTS[verdict])),
      el(
        "div",
        reward && el("p.medium", el("span.was", reward.before), el("span.arrow", " → "), reward.after),
        answer.after && el("p.medium", answer.after),
        success && el("p.small", `success ${success.before} → ${success.after}`),
      ),
      el("div", reward && bar(answer)),
      el("p.words", answer.sentence),
    );
  };
  return el("div.results", rows.map(result));
}
