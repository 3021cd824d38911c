// Building the page. Text only ever becomes a text node, so nothing from a run is read as markup.

const DATA = JSON.parse(document.getElementById("data").textContent);
const RUNS = DATA.runs;
const SEVERAL = RUNS.length > 1;
const ARMS = DATA.comparison?.arms ?? [{ name: "", runs: [0], counted: [0] }];
const LAST_STEP = Math.max(1, ...RUNS.map((run) => run.steps));
const NUM_COLOURS = 8;
// Control characters, and those that reorder a line, are spelled out.
const UNSAFE = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

function visible(text) {
  return String(text).replace(UNSAFE, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

// `el("p.note", ...)`. A child may be a node, text, a list of children, or nothing.
function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  return add(node, children);
}

function add(node, ...children) {
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) node.append(child);
    else if (child || child === 0) node.append(visible(child));
  }
  return node;
}

function fill(node, ...children) {
  node.replaceChildren();
  return add(node, children);
}

function styled(node, styles) {
  Object.assign(node.style, styles);
  return node;
}

function button(spec, onclick, ...children) {
  return Object.assign(el(`button${spec}`, children), { type: "button", onclick });
}

// A labelled control in a row of filters.
function field(title, name, control) {
  return el("label", el("span", title), Object.assign(control, { name }));
}

// `choices` are values, or [value, words]. `any` is the words for the empty value.
function setChoices(select, choices, any) {
  const kept = select.value;
  const pairs = [...(any ? [["", any]] : []), ...choices.map((one) => (Array.isArray(one) ? one : [one, one]))];
  fill(select, pairs.map(([value, words]) => Object.assign(el("option", String(words)), { value })));
  if (pairs.some(([value]) => String(value) === kept)) select.value = kept;
  return select;
}

function menu(choices, any) {
  return setChoices(el("select"), choices, any);
}

function input(type, placeholder) {
  return Object.assign(el("input"), { type, placeholder, step: "any", autocomplete: "off" });
}

function runMenu() {
  return menu(RUNS.map((run, index) => [index, run.name]));
}

function distinct(values) {
  return [...new Set(values)];
}

function colour(index) {
  return `--series-${index % NUM_COLOURS}`;
}

function swatched(ink, words) {
  return el("span.run", styled(el("i.swatch"), { background: `var(${ink})` }), words);
}

function armOf(run) {
  return ARMS.findIndex((arm) => arm.runs.includes(RUNS.indexOf(run)));
}

// An arm of one run goes by that run's name.
function armName(arm) {
  return arm.runs.length > 1 ? arm.name : RUNS[arm.runs[0]].name;
}

function runLabel(run) {
  return swatched(colour(armOf(run)), run.name);
}

function searched(control) {
  return control.value.trim().toLowerCase();
}

function figure(value) {
  if (value === null || value === undefined) return "–";
  const small = value !== 0 && Math.abs(value) < 0.1;
  const digits = small ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 3 };
  return value.toLocaleString("en-US", digits).replace("-", "−");
}

function count(amount, noun) {
  return `${figure(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

function duration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return seconds < 5400 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function table(spec, heads, rows) {
  const head = el("thead", el("tr", heads.map((words) => el("th", words))));
  return el("div.scrolls", el(`table${spec}`, head, el("tbody", rows)));
}
