// The curves, drawn by Plotly. Titles and legends are our own elements.

const MOST_METRIC_CHARTS = 24;
// `keys` are tried in turn. An evaluation and an environment of a mix log them under a prefix.
const REWARD = { title: "Reward", keys: ["reward/avg_raw_reward", "avg_score"] };
const SUCCESS = { title: "Success", keys: ["environment/success/mean"], share: true };
const EPISODE_CHARTS = [
  { title: "Sampled tokens per episode", keys: ["generate/avg_assistant_tokens"], fromZero: true },
  { title: "Cut off by a limit", keys: ["rollout/avg_truncated"], share: true, fromZero: true },
  { title: "Failed episodes", keys: ["rollout/num_failed"], fromZero: true },
];
const TRAINER_CHARTS = [
  { title: "Entropy", keys: ["policy/policy_entropy"], fromZero: true },
  { title: "KL to the reference", keys: ["policy/policy_kl", "loss/avg_kl"], absent: "Logged only with a KL term." },
  { title: "KL to the teacher", keys: ["opd/reverse_kl"] },
  { title: "Spread of rewards in a group", keys: ["rollout/in_group_std"], fromZero: true },
  { title: "Gradient norm", keys: ["policy/grad_norm"], fromZero: true },
  { title: "Sampler-trainer logprob gap", keys: ["policy/minibatch_rollout_logprobs_abs_diff_mean"], fromZero: true },
  { title: "Seconds a step", keys: ["timing/step"], fromZero: true },
];
const PHASES = [
  ["Sampling", ["timing/generate", "timing/wait_for_generation_buffer"]],
  ["Update", ["timing/train_critic_and_policy"]],
  ["Forward pass", ["timing/fwd_logprobs_values_reward"]],
  ["Weight sync", ["timing/sync_weights"]],
  ["Checkpoints", ["timing/save_checkpoints"]],
  ["Evaluation", ["timing/eval"]],
];
const FEWEST_SMOOTHED = 40;
const DASHES = ["solid", "dash", "dashdot", "longdash"];
const drawings = new Map();

function showCurves(section) {
  const environments = distinct(RUNS.flatMap(environmentsOf)).sort();
  const scope = menu(environments, "All environments");
  const [byEnvironment, whole, picked] = [el("div"), el("div"), el("div.charts")];
  const keys = distinct(RUNS.flatMap((run) => Object.keys(run.curves))).sort();
  if (!keys.length) return add(section, el("p.note", "No step has been logged."));
  const metric = menu(keys, "Choose a key");
  add(
    section,
    el("div.filters", environments.length > 1 && field("Environment", "environment", scope), legend()),
    byEnvironment,
    whole,
    el("div.filters.apart", field("Any logged metric", "metric", metric)),
    picked,
    distinct(RUNS.map((run) => run.sampling.curves)).map((text) => text && el("p.note", text)),
  );
  let drawn = null;
  addressed("curves", [Object.assign(scope, { name: "environment" }), metric], (wanted) => {
    restore(wanted, scope, metric);
    if (drawn !== scope.value) replaceCharts(byEnvironment, environmentCharts((drawn = scope.value)));
    const key = metric.value;
    const lines = RUNS.map((run) => ({ run, curve: run.curves[key], held: key.startsWith("eval/") }));
    replaceCharts(picked, key && lineChart({ title: key }, lines.filter((line) => line.curve)));
  });
  const title = environments.length > 1 ? "The trainer, over all environments" : "The trainer";
  const seconds = (RUNS[0].timings["timing/step"] ?? 0) + (RUNS[0].timings["timing/eval"] ?? 0);
  replaceCharts(whole, [
    group(title, TRAINER_CHARTS.map((chart) => chartOf(chart, ""))),
    group(SEVERAL ? "Time per phase" : `Time per phase, of ${duration(seconds)} in all`, timeCharts()),
  ]);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawings.forEach((draw) => draw()));
}

function legend() {
  const training = RUNS.some((run) => run.steps >= FEWEST_SMOOTHED) ? "Training, raw and smoothed" : "Training";
  const kinds = [el("span.run", el("i.key"), training), el("span.run", el("i.key.held"), "Held out")];
  const arms = SEVERAL && ARMS.map((arm, index) => swatched(colour(index), armName(arm)));
  const band = ARMS.some((arm) => arm.counted.length > 1) && el("span.run", el("i.key.band"), "Lowest to highest seed");
  return el(SEVERAL ? "p.legend.neutral" : "p.legend", arms, kinds, band);
}

function group(title, charts, spec = "") {
  const shown = charts.filter(Boolean);
  const grid = el(`div.charts${spec}${shown.length % 4 === 0 ? ".fours" : ""}`, shown);
  return shown.length > 0 && [title && el("h3.group", title), grid];
}

function environmentCharts(scope) {
  const keys = RUNS.flatMap((run) => Object.keys(run.curves));
  const names = distinct(keys.map((key) => key.match(/(?:^|\/)environment\/(.+)\/mean$/s)?.[1]));
  const own = names
    .filter((name) => name && name !== "success" && !name.startsWith("success/pass_at_"))
    .map((title) => ({ title, keys: [`environment/${title}/mean`] }))
    .filter((chart) => linesOf(chart, scope).length);
  const more = own.splice(MOST_METRIC_CHARTS).length;
  return [
    group("", [REWARD, SUCCESS].map((chart) => chartOf(chart, scope)), ".main"),
    group("Reward functions and metrics, unweighted", own.map((chart) => chartOf(chart, scope))),
    more > 0 && el("p.note", `${figure(more)} more are under “Any logged metric”.`),
    group("Length and failures", EPISODE_CHARTS.map((chart) => chartOf(chart, scope))),
  ];
}

function linesOf({ keys }, scope) {
  const spelled = scope.replaceAll("/", "_");
  return RUNS.flatMap((run) =>
    Object.entries({ train: "", eval: "eval/all/" }).map(([phase, overall]) => {
      const prefixes = [`${phase}/verifiers_${spelled}/`, `${phase}/${spelled}/`];
      if (!scope || run.only[phase]?.replaceAll("/", "_") === spelled) prefixes.push(overall);
      const curve = prefixes.flatMap((prefix) => keys.map((key) => run.curves[prefix + key])).find(Boolean);
      return { run, curve, held: phase === "eval" };
    }),
  ).filter((line) => line.curve);
}

function chartOf(chart, scope) {
  const lines = linesOf(chart, scope);
  if (lines.length) return lineChart(chart, lines);
  const trained = RUNS.some((run) => run.steps);
  return trained && chart.absent && el("figure", el("figcaption", chart.title), el("p.absent", chart.absent));
}

function lineChart({ title, share, fromZero }, ofRuns) {
  const values = ofRuns.flatMap((line) => line.curve.y);
  const yaxis = { rangemode: fromZero ? "tozero" : "normal" };
  const percent = share && values.every((value) => value >= 0 && value <= 1);
  if (percent) yaxis.tickformat = ".1~%";
  if (values.every((value) => value === 0)) Object.assign(yaxis, { range: [-0.05, 1.05], dtick: 1 });
  const smooth = ofRuns.some(({ curve, held }) => !held && curve.x.length >= FEWEST_SMOOTHED);
  const lines = byArm(ofRuns);
  const traces = () =>
    lines.flatMap(({ name, ink, curve, held, dash, seeds }) => {
      const color = shade(ink);
      const trace = {
        x: curve.x,
        y: curve.y,
        name: escaped(name),
        mode: curve.x.length === 1 || (held && curve.x.length <= 40) ? "lines+markers" : "lines",
        line: { color, width: held ? 1.5 : 1.75, dash },
        marker: { color, size: 8, line: { color: shade("--card"), width: 1.5 } },
        cliponaxis: false,
      };
      const calm = smooth && !held && curve.x.length > 1 ? smoothed : null;
      if (seeds) return [band(curve.x, calm ? seeds.map(calm) : seeds, color), { ...trace, y: calm?.(curve.y) ?? curve.y }];
      const faint = { ...trace, opacity: SEVERAL ? 0.16 : 0.3, line: { color, width: 1 } };
      return calm ? [faint, { ...trace, y: calm(curve.y) }] : trace;
    });
  return stepPlot(title, traces, yaxis, lines, percent ? (value) => `${(100 * value).toFixed(1)}%` : figure);
}

// The runs that count for an arm become one line, on the steps that they all have. Any other run keeps its own.
function byArm(lines) {
  return ARMS.flatMap((arm, index) =>
    [false, true].flatMap((held) => {
      const own = lines.filter((line) => line.held === held && armOf(line.run) === index);
      const line = (name, curve, apart) => ({
        name: [SEVERAL && shortName(name, 60), held ? "held out" : "training"].filter(Boolean).join(", "),
        ink: colour(SEVERAL ? index : Number(held)),
        dash: held ? "dot" : DASHES[(Math.floor(index / NUM_COLOURS) + apart) % DASHES.length],
        curve,
        held,
      });
      const counted = own.filter(({ run }) => arm.counted.includes(RUNS.indexOf(run)));
      const points = counted.map(({ curve }) => new Map(curve.x.map((x, at) => [x, curve.y[at]])));
      const x = counted.length > 1 ? counted[0].curve.x.filter((step) => points.every((one) => one.has(step))) : [];
      // Long curves of which some skip steps have their points at different places.
      if (!x.length || counted.some(({ curve }) => curve.x.length > 2 * x.length)) {
        return own.map(({ run, curve }) => line(run.name, curve, 0));
      }
      const seeds = points.map((one) => x.map((step) => one.get(step)));
      const mean = (...all) => all.reduce((sum, value) => sum + value) / all.length;
      const [y, low, high] = [mean, Math.min, Math.max].map((how) => across(seeds, how));
      const others = own.filter((one) => !counted.includes(one)).map(({ run, curve }) => line(run.name, curve, 1));
      return [{ ...line(arm.name, { x, y, low, high, width: counted[0].curve.width }, 0), seeds }, ...others];
    }),
  );
}

function across(seeds, how) {
  return seeds[0].map((_, at) => how(...seeds.map((seed) => seed[at])));
}

function band(x, seeds, color) {
  const y = [...across(seeds, Math.min), ...across(seeds, Math.max).reverse()];
  const outline = { x: [...x, ...[...x].reverse()], y, mode: "lines", line: { width: 0 } };
  return { ...outline, name: "spread", fill: "toself", fillcolor: color, opacity: 0.15 };
}

// A mean over about a sixth of the curve, which weighs near points most.
function smoothed(values) {
  const reach = Math.ceil(values.length / 12);
  return values.map((_, middle) => {
    let [sum, weights] = [0, 0];
    for (let at = Math.max(middle - reach, 0); at <= Math.min(middle + reach, values.length - 1); at += 1) {
      const weight = reach + 1 - Math.abs(at - middle);
      sum += weight * values[at];
      weights += weight;
    }
    return sum / weights;
  });
}

function stepAxis() {
  const last = LAST_STEP;
  const caption = { text: "step", standoff: 4, font: { size: 11 } };
  return { range: [-0.02 * last, 1.02 * last], showgrid: false, title: caption, ...(last < 8 && { dtick: 1 }) };
}

function timeCharts() {
  const spent = (run, keys) => run.timings[keys.find((key) => key in run.timings)] ?? 0;
  // A phase that took next to no time would only crowd the legend.
  const phases = PHASES.map(([name, keys], index) => ({ name, keys, ink: colour(index) })).filter(({ keys }) =>
    RUNS.some((run) => spent(run, keys) > spent(run, ["timing/step"]) / 1000),
  );
  if (!phases.length) return [];
  const key = () => el("p.legend", phases.map(({ name, ink }) => swatched(ink, name)));
  const places = RUNS.map((run, index) => index);
  const totals = () =>
    phases.map(({ name, keys, ink }) => ({
      type: "bar",
      orientation: "h",
      name,
      x: RUNS.map((run) => spent(run, keys)),
      y: places,
      width: SEVERAL ? 0.6 : 0.35,
      marker: { color: shade(ink) },
      hovertemplate: `${name}: %{x:,.1f} s<extra></extra>`,
    }));
  const names = RUNS.map((run) => (SEVERAL ? escaped(shortName(run.name, 24)) : ""));
  const yaxis = { tickvals: places, ticktext: names, range: [RUNS.length - 0.5, -0.5], showgrid: false };
  const overall = plot("Seconds in all", totals, { barmode: "stack", hovermode: "closest", yaxis });
  overall.querySelector(".plot").style.minHeight = `${RUNS.length * 22}px`;
  const lines = phases
    .map(({ name, keys, ink }) => ({ name, ink, curve: keys.map((one) => RUNS[0].curves[one]).find(Boolean) }))
    .filter((line) => line.curve);
  const byStep = () =>
    lines.map(({ name, ink, curve }) => {
      const mode = ["Checkpoints", "Evaluation"].includes(name) || curve.x.length === 1 ? "markers" : "lines";
      const color = shade(ink);
      return { name, x: curve.x, y: curve.y, mode, marker: { color }, line: { color, width: 1.75 } };
    });
  const each = () => stepPlot("Seconds in each step", byStep, { rangemode: "tozero" }, lines, figure);
  return [!SEVERAL && add(each(), key()), add(overall, key())];
}

function stepPlot(title, traces, yaxis, lines, written) {
  const chart = plot(title, traces, { xaxis: stepAxis(), yaxis });
  followPointer(chart.querySelector(".plot"), lines, written);
  return chart;
}

// A figure that is drawn once it is on the page, and again when the colours change.
function plot(title, traces, { xaxis, yaxis, ...rest }) {
  const node = el("div.plot");
  drawings.set(node, () => {
    const ticks = { exponentformat: "e", nticks: 6, ticklabelstandoff: 4 };
    const axis = { gridcolor: shade("--grid"), zeroline: false, automargin: true, ...ticks };
    const tooltip = { bgcolor: shade("--card"), bordercolor: shade("--line"), font: { color: shade("--ink") } };
    const layout = {
      margin: { l: 36, r: 10, t: 8, b: 34 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: shade("--faint") },
      hoverlabel: tooltip,
      hovermode: false,
      // Dragging zooms, except where it has to scroll the page.
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
      showlegend: false,
      xaxis: { ...axis, ...xaxis },
      yaxis: { ...axis, ...yaxis },
      ...rest,
    };
    Plotly.react(node, traces(), layout, { displayModeBar: false, responsive: true, showTips: false });
  });
  return el("figure", el("figcaption", title), node);
}

function replaceCharts(parent, children) {
  for (const node of parent.querySelectorAll(".plot")) {
    Plotly.purge(node);
    drawings.delete(node);
  }
  for (const node of fill(parent, children).querySelectorAll(".plot")) drawings.get(node)();
}

function shortName(name, longest) {
  return name.length > longest ? `…${name.slice(1 - longest)}` : name;
}

function shade(variable) {
  return getComputedStyle(document.documentElement).getPropertyValue(variable).trim();
}

// Plotly reads some tags, links among them, and `%{...}` in the text that it is given.
function escaped(text) {
  return visible(text).replace(/[&<>%$]/g, (found) => `&#${found.charCodeAt(0)};`);
}
