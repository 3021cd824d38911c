// The config: the keys that differ between runs, the main ones, and all the others.

function showSettings(section) {
  const { rows, omitted } = DATA.settings;
  const of = (kind) => rows.filter((row) => row.kind === kind);
  const cell = (value) => el("td", value ?? el("span.was", "not set"));
  const line = ({ key, values }) => el("tr", cell(key), values.map(cell));
  if (SEVERAL) {
    add(section, el("h3.group", "Runs"), el("div.runs", RUNS.map((run) => el("div", runLabel(run), facts(run)))));
    const differing = of("differs").map(line);
    add(section, el("h3.group", "Keys that differ"));
    if (differing.length) add(section, table(".differs", ["Key", ...RUNS.map(runLabel)], differing));
    else add(section, el("p.note", "None, unless it is a hidden one."));
  }
  if (!rows.length) return add(section, el("p.note", "There is no config to show."));
  const [search, others] = [input("search", "A key or a value"), el("div")];
  search.oninput = () => {
    const wanted = search.value.toLowerCase();
    const found = of("other").filter(({ key, values }) => `${key} ${values[0]}`.toLowerCase().includes(wanted));
    fill(others, table(".shared", ["Key", "Value"], found.map(line)));
  };
  search.oninput();
  const filters = el("div.filters", field("Search", "search", search));
  add(
    section,
    of("main").length > 0 && [SEVERAL && el("h3.group", "In common"), table(".shared", ["Key", "Value"], of("main").map(line))],
    of("other").length > 0 &&
      el("details", el("summary", count(of("other").length, "other key")), filters, others),
    el("p.note", "Values that look like secrets are hidden.", omitted > 0 && ` ${count(omitted, "key")} did not fit.`),
  );
}
