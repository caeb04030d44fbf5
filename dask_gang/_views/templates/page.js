// The scheduler draws the page. This script keeps fetching it, and swaps the main element in.
const form = document.querySelector("form");
const pause = document.getElementById("pause");
const state = document.getElementById("state");
let paused = false;
let updated = new Date();
let timer;
let latest = 0;

function show(kind, text) {
  state.className = kind;
  if (state.textContent !== text) state.textContent = text;
}

async function load(turn) {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(10000) });
  if (!response.ok) {
    throw new Error(response.status === 404 ? "the plugin is not registered" : response.statusText);
  }
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (turn !== latest) return;
  document.querySelector("main").replaceChildren(...page.querySelector("main").childNodes);
  updated = new Date();
  show(...(paused ? ["", "paused"] : ["live", "live"]));
}

async function refresh(asked) {
  clearTimeout(timer);
  const turn = ++latest;
  const start = performance.now();
  // Stand still while somebody selects an id to copy it.
  if (!asked && (paused || !getSelection().isCollapsed)) {
    show("", "paused");
  } else if (asked || !document.hidden) {
    try {
      await load(turn);
    } catch (error) {
      const why = error.name === "Error" ? error.message : "the scheduler does not answer";
      show("stale", `${why}; this is from ${updated.toLocaleTimeString()}`);
    }
  }
  // A busy scheduler is asked less often.
  const delay = Math.min(Math.max(1000, 10 * (performance.now() - start)), 10000);
  if (turn === latest) timer = setTimeout(refresh, delay);
}

form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", () => {
  history.replaceState(null, "", "?" + new URLSearchParams(new FormData(form)));
  clearTimeout(timer);
  latest++;
  timer = setTimeout(refresh, 150, true);
});
pause.addEventListener("click", () => {
  paused = !paused;
  pause.textContent = paused ? "Resume" : "Pause";
  refresh(!paused);
});
show("live", "live");
timer = setTimeout(refresh, 1000);
