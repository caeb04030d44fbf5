// The scheduler draws the page. This script keeps fetching it, and changes only what differs, so
// that scrolling, focus and an open tooltip stay as they are.
const form = document.querySelector("form");
const main = document.querySelector("main");
const pause = document.getElementById("pause");
const state = document.getElementById("state");
// After so many milliseconds without an answer, the page stops calling itself live.
const PATIENCE = 2000;
let paused = false;
let updated = new Date();
let timer;
let latest = 0;

function show(kind, text) {
  state.className = kind;
  if (state.textContent !== text) state.textContent = text;
}

function stale(why) {
  show("stale", `${why}; this is from ${updated.toLocaleTimeString()}`);
}

function identity(node) {
  return `${node.nodeName} ${node.dataset?.key ?? ""}`;
}

// Make `old` look like `fresh`, and keep every node that both have.
function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  // A browser closes a tooltip whose text changes.
  if (old.nodeName === "title" && old.parentNode.matches(":hover")) return;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const spare = new Map();
  for (const node of old.childNodes) {
    if (!spare.has(identity(node))) spare.set(identity(node), []);
    spare.get(identity(node)).push(node);
  }
  const pairs = [...fresh.childNodes].map((node) => [spare.get(identity(node))?.shift(), node]);
  // Moving a node resets it, so what is gone is removed first and the rest stays in place.
  for (const node of [...spare.values()].flat()) node.remove();
  let next = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept) update(kept, node);
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? node, next);
  }
}

function standsStill() {
  const selection = getSelection();
  return paused || (!selection.isCollapsed && selection.containsNode(main, true));
}

async function load(turn, asked) {
  const address = new URL(location.href);
  address.searchParams.set("width", main.clientWidth);
  address.searchParams.set("zone", -new Date().getTimezoneOffset());
  // A page that stands still only asks whether the scheduler is there.
  const onlyAsks = !asked && standsStill();
  if (onlyAsks) address.search = "limit=0&last=0";
  const response = await fetch(address, { signal: AbortSignal.timeout(30000) });
  if (response.status === 404) throw new Error("the plugin is not registered");
  if (response.status === 400) throw new Error(await response.text());
  if (!response.ok) throw new Error(`the scheduler does not answer (${response.status})`);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (turn !== latest) return;
  if (asked || !(onlyAsks || standsStill())) {
    update(main, page.querySelector("main"));
    updated = new Date();
  }
  show(...(standsStill() ? ["", "paused"] : ["live", "live"]));
}

async function refresh(asked) {
  clearTimeout(timer);
  const turn = ++latest;
  const start = performance.now();
  if (asked || !document.hidden) {
    const late = setTimeout(() => turn === latest && stale("the scheduler does not answer"), PATIENCE);
    try {
      await load(turn, asked);
    } catch (error) {
      if (turn === latest) stale(error.name === "Error" ? error.message : "the scheduler does not answer");
    }
    clearTimeout(late);
  }
  // A busy scheduler is asked less often.
  const delay = Math.min(Math.max(1000, 10 * (performance.now() - start)), 3000);
  if (turn === latest) timer = setTimeout(refresh, delay);
}

function refreshSoon() {
  clearTimeout(timer);
  latest++;
  timer = setTimeout(refresh, 150, true);
}

form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", () => {
  const query = "?" + new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  history.replaceState(null, "", query);
  document.getElementById("json").href = "gang.json" + query;
  refreshSoon();
});
pause.addEventListener("click", () => {
  paused = !paused;
  pause.textContent = paused ? "Resume" : "Pause";
  refresh(!paused);
});
addEventListener("resize", () => standsStill() || refreshSoon());
document.addEventListener("visibilitychange", () => refresh(false));
show("live", "live");
// Only the browser knows its width and its time zone.
refresh(false);
