const NAME = SEVERAL ? `${RUNS.length} runs compared` : RUNS[0].name;
document.title = `${visible(NAME)} · Training report`;
add(document.getElementById("name"), el("span.was", "Training report"), el("b", NAME));
add(document.querySelector("footer"), `Written by skyrl-verifiers ${DATA.release} on ${DATA.written}.`);
showAnswer(document.getElementById("answer"));
showPairs(document.getElementById("pairs"));
showEpisodes(document.getElementById("episodes"));
showSettings(document.getElementById("settings"));
showCurves(document.getElementById("curves"));
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = (event) => {
    event.preventDefault();
    goTo(link.hash.slice(1));
  };
}
addEventListener("popstate", followAddress);
followAddress();
