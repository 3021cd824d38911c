// The config: the keys that differ between runs, the main ones, and all the others.

const MOST_COLUMNS = 4;
const NARROW = matchMedia("(max-width: 760px)");

function showSettings(section) {
  const { rows, omitted } = DATA.settings;
  if (SEVERAL) {
    add(section, el("h3.group", "Runs"), el("div.runs", RUNS.map((run) => el("div", runLabel(run), facts(run)))));
  }
  if (!rows.length) return add(section, el("p.note", "There is no config to show."));
  const [search, tables] = [input("search", "A key or a value"), el("div")];
  const refresh = (state) => {
    restore(state, search);
    const wanted = searched(search);
    const found = rows.filter(({ key, values }) => [key, ...values].join(" ").toLowerCase().includes(wanted));
    const [differs, main, other] = ["differs", "main", "other"].map((kind) => found.filter((row) => row.kind === kind));
    const others = el("details", el("summary", count(other.length, "other key")), sharedTable(other));
    fill(
      tables,
      SEVERAL && (differs.length > 0 || !wanted) && [el("h3.group", "Keys that differ"), differingTable(differs)],
      main.length > 0 && [SEVERAL && el("h3.group", "In common"), sharedTable(main)],
      other.length > 0 && Object.assign(others, { open: wanted !== "" }),
      found.length === 0 && el("p.absent", "No key or value has this text."),
    );
  };
  add(
    section,
    el(SEVERAL ? "div.filters.apart" : "div.filters", field("Search", "search", search)),
    tables,
    el("p.note", "Values that look like secrets are hidden.", omitted > 0 && ` ${count(omitted, "key")} did not fit.`),
  );
  addressed("settings", [search], refresh);
}

function sharedTable(rows) {
  return table(".shared", ["Key", "Value"], rows.map(({ key, values }) => el("tr", el("td", key), el("td", values[0]))));
}

// A column for each arm. Where the columns do not fit, the cells stand under each other, each with its arm's name.
function differingTable(rows) {
  if (!rows.length) return el("p.note", "None, unless it is a hidden one.");
  const cell = (values, arm) => {
    const own = distinct(arm.runs.map((place) => values[place]));
    const node = el("td", own.map((value) => el("div", value ?? el("span.was", "not set"))));
    node.dataset.arm = visible(armName(arm));
    return node;
  };
  const lines = rows.map(({ key, values }) => el("tr", el("td", key), ARMS.map((arm) => cell(values, arm))));
  const heads = ARMS.map((arm, index) => swatched(colour(index), armName(arm)));
  const view = table(".differs", ["Key", ...heads], lines);
  NARROW.onchange = () => view.firstChild.classList.toggle("stacked", NARROW.matches || ARMS.length > MOST_COLUMNS);
  NARROW.onchange();
  return view;
}
