// Which arm is best, and each arm's seeds on one axis.

function comparisonView({ results, notes }) {
  return [results.map(rankingView), notes.length > 0 && el("ul.warnings.remarks", notes.map((text) => el("li", text)))];
}

function rankingView({ about, sentence, rows }) {
  const seeds = rows.flatMap((row) => row.seeds);
  const [least, most] = [Math.min(...seeds), Math.max(...seeds)];
  const place = (value) => (most > least ? 4 + (92 * (value - least)) / (most - least) : 50);
  const reach = reachOf(rows.filter((row) => row.range));
  const spread = (row) => {
    const [low, high] = [Math.min(...row.seeds), Math.max(...row.seeds)].map(place);
    const marks = [
      styled(el("i.span"), { left: `${low}%`, width: `${high - low}%` }),
      row.seeds.map((seed) => styled(el("i.point"), { left: `${place(seed)}%` })),
    ];
    return styled(el("div.interval.seeds", marks), { color: `var(${colour(row.arm)})` });
  };
  const line = (row) =>
    el(
      "div.result.arm",
      el("div.who", swatched(colour(row.arm), ARMS[row.arm].name), el(`b.${row.verdict}`, row.standing)),
      el("p.medium", row.mean),
      el("div", spread(row), el("p.small", row.spread)),
      el("div", row.range && [intervalBar(row, reach), el("p.small", row.gap)]),
    );
  const titles = ["Arm", "Held-out reward", "Each seed", rows.length > 1 && "Against the highest"];
  return el(
    "div.ranking",
    about && el("h3.group", about),
    el("p.sentence", sentence),
    rows.length > 0 && el("div.results", el("div.result.arm.heads", titles.map((title) => el("span", title))), rows.map(line)),
  );
}
