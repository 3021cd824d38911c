// What is under the pointer in a chart of steps. Plotly's own label would snap to a marker at another step.

// `lines` have a name, an ink and a curve. A point of a curve may be the mean of `width` logged values.
function followPointer(node, lines, written) {
  const [rule, tip] = [el("div.rule"), el("div.tip")];
  const hide = () => [rule, tip].forEach((part) => part.remove());
  const show = ({ clientX, buttons, pointerType }) => {
    const [area, frame] = [node.querySelector(".nsewdrag"), node.parentNode].map((part) => part.getBoundingClientRect());
    if (clientX < area.left || clientX > area.right || (buttons && pointerType === "mouse")) return hide();
    const [first, last] = node.layout.xaxis.range;
    const step = Math.min(Math.max(Math.round(first + ((last - first) * (clientX - area.left)) / area.width), 0), LAST_STEP);
    fill(tip, el("b", `Step ${figure(step)}`), lines.map((line) => tipLine(line, step, written)));
    add(node.parentNode, rule, tip);
    const at = area.left - frame.left + (area.width * (step - first)) / (last - first);
    const top = `${area.top - frame.top}px`;
    styled(rule, { left: `${at}px`, top, height: `${area.height}px` });
    const beside = at > frame.width / 2 ? at - tip.offsetWidth - 12 : at + 12;
    styled(tip, { left: `${Math.max(Math.min(beside, frame.width - tip.offsetWidth), 0)}px`, top });
  };
  Object.assign(node, { onpointermove: show, onpointerdown: show });
  node.onpointerleave = ({ pointerType }) => pointerType === "mouse" && hide();
}

// A line that has no point at the step gives its nearest, and says where that is.
function tipLine({ name, ink, curve }, step, written) {
  const at = curve.x.reduce((best, x, index) => (Math.abs(x - step) < Math.abs(curve.x[best] - step) ? index : best), 0);
  const x = figure(Math.round(curve.x[at]));
  const where = curve.width > 1 ? `around step ${x}` : curve.x[at] !== step && `at step ${x}`;
  const spread = curve.low && `(${written(curve.low[at])} to ${written(curve.high[at])})`;
  return el("p", swatched(ink, name), " ", el("b", written(curve.y[at])), [spread, where].map((text) => text && ` ${text}`));
}
