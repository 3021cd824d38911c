// The config: the keys that differ between runs, the main ones, and all the others.

function showSettings(section) {
  const { rows, omitted } = DATA.settings;
  const of = (kind) => rows.filter((row) => row.kind === kind);
  const line = ({ key, values }) => el("tr", el("td", key), values.map((value) => el("td", value ?? el("span.was", "not set"))));
  if (SEVERAL) {
    add(section, el("h3.group", "Runs"), el("div.runs", RUNS.map((run) => el("div", runLabel(run), facts(run)))));
    const differing = of("differs").map(line);
    add(section, el("h3.group", "Keys that differ"));
    add(section, differing.length ? table(".differs", ["Key", ...RUNS.map(runLabel)], differing) : el("p.note", "None that this page shows."));
  }
  if (!rows.length) return add(section, el("p.note", "There is no config to show."));
  const [search, others] = [input("search", "A key or a value"), el("div")];
  search.oninput = () => {
    const wanted = search.value.toLowerCase();
    const found = of("other").filter(({ key, values }) => `${key} ${values[0]}`.toLowerCase().includes(wanted));
    fill(others, table(".shared", ["Key", "Value"], found.map(line)));
  };
  search.oninput();
  add(
    section,
    of("main").length > 0 && [SEVERAL && el("h3.group", "In common"), table(".shared", ["Key", "Value"], of("main").map(line))],
    el("details", el("summary", count(of("other").length, "other key")), el("div.filters", field("Search", "search", search)), others),
    el("p.note", "Values that look like secrets are hidden.", omitted > 0 && ` There was no room for ${count(omitted, "key")}.`),
  );
}
