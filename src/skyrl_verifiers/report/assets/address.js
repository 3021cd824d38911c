// The page's address holds the filters and the open episode, as `#section?section.control=value`.

// For each section: how to read what it shows, and how to show that again.
const VIEWS = new Map();
let lastChange = null;

// `refresh(wanted)` draws the section. With `wanted`, it first sets its controls to those values.
function addressed(name, controls, refresh, more = () => ({})) {
  const read = () => ({ ...Object.fromEntries(controls.map((one) => [one.name, one.value])), ...more() });
  VIEWS.set(name, { read, refresh, shown: null });
  for (const control of controls) {
    control.addEventListener("input", () => {
      refresh();
      remember(name, control.tagName === "INPUT" && control);
    });
  }
}

// A menu that lacks the value goes back to its first choice.
function restore(wanted, ...controls) {
  for (const control of wanted ? controls : []) {
    control.value = wanted[control.name] ?? "";
    if (control.selectedIndex < 0) control.selectedIndex = 0;
  }
}

// Changes that follow each other from one `source`, such as the letters of a search, are one step of the history.
function remember(section, source) {
  const query = new URLSearchParams();
  for (const [name, view] of VIEWS) {
    const values = Object.entries(view.read()).filter(([, value]) => value !== "");
    for (const [key, value] of values) query.append(`${name}.${key}`, value);
    view.shown = JSON.stringify(Object.fromEntries(values));
  }
  const hash = `#${section}${query.size ? `?${query}` : ""}`;
  if (hash !== location.hash) history[source && source === lastChange ? "replaceState" : "pushState"](null, "", hash);
  lastChange = source;
}

function followAddress() {
  const [section, ...rest] = location.hash.slice(1).split("?");
  const query = [...new URLSearchParams(rest.join("?"))];
  for (const [name, view] of VIEWS) {
    const own = query.filter(([key]) => key.startsWith(`${name}.`));
    const wanted = Object.fromEntries(own.map(([key, value]) => [key.slice(name.length + 1), value]));
    if (view.shown !== JSON.stringify(wanted)) view.refresh(wanted);
    view.shown = JSON.stringify(wanted);
  }
  lastChange = null;
  enter(section);
}

// The keyboard goes on from what the section is about, and not from its first filter.
function enter(name) {
  const section = document.getElementById(name);
  if (section?.tagName !== "SECTION") return;
  section.scrollIntoView();
  (section.querySelector("[aria-current], .next:enabled") ?? section).focus({ preventScroll: true });
}

function goTo(name, wanted) {
  if (wanted) VIEWS.get(name).refresh(wanted);
  remember(name);
  enter(name);
}
