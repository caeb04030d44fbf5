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
// The filters that the tables show. Until they are those of the address, nothing stands still.
let filters;

function show(kind, text) {
  state.className = kind;
  if (state.textContent !== text) state.textContent = text;
}

function stale(why) {
  show("stale", `${why}; this is from ${updated.toLocaleTimeString()}`);
}

function hasKey(node) {
  return node?.dataset?.key !== undefined;
}

function identity(node) {
  return `${node.nodeName} ${node.dataset?.key ?? ""}`;
}

function isAtEnd(box) {
  return box.scrollHeight - box.scrollTop - box.clientHeight < 4;
}

// Make `old` look like `fresh`, and keep every node that both have.
function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  // A browser closes a tooltip whose text changes.
  if (old.nodeName === "title" && old.parentNode.matches(":hover")) return;
  // Only the last lines are sent, so those that somebody has scrolled back to would slip away.
  if (old.id === "output" && !isAtEnd(old)) return;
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
    // What has no key, such as white space or a line of the axis, makes way for what has one.
    while (hasKey(kept) && !hasKey(next)) next = next.nextSibling;
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? node, next);
  }
}

// Keep the output's last line in sight over a `change`, unless the reader has scrolled back.
function followOutput(change) {
  const before = document.getElementById("output");
  const follows = !before || isAtEnd(before);
  const isPageAtEnd = before && scrollY > 0 && isAtEnd(document.documentElement);
  change();
  const output = document.getElementById("output");
  if (output && follows) output.scrollTop = output.scrollHeight;
  if (isPageAtEnd) scrollTo(scrollX, document.documentElement.scrollHeight);
}

function draw(page) {
  const link = main.querySelector("a:focus");
  followOutput(() => update(main, page.querySelector("main")));
  document.title = page.title;
  updated = new Date();
  filters = location.search;
  // A row may have changed its place in the queue, or have gone to another table.
  if (link && !link.matches(":focus")) {
    [...main.querySelectorAll("a")].find((a) => a.href === link.href)?.focus({ preventScroll: true });
  }
}

function whyStill() {
  if (paused) return "paused";
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(main, true) && "paused while text is selected";
}

function standsStill() {
  return filters === location.search && whyStill();
}

async function load(turn) {
  const address = new URL(location.href);
  address.searchParams.set("width", main.clientWidth);
  address.searchParams.set("zone", -new Date().getTimezoneOffset());
  // A page that stands still only asks whether the scheduler is there.
  const onlyAsks = standsStill();
  if (onlyAsks) address.search = "limit=0&last=0";
  const response = await fetch(address, { signal: AbortSignal.timeout(30000) });
  if (response.status === 404) throw new Error("the plugin is not registered");
  if (response.status === 400) throw new Error(await response.text());
  if (!response.ok) throw new Error(`the scheduler does not answer (${response.status})`);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (turn !== latest) return;
  if (!onlyAsks && !standsStill()) draw(page);
  show(...(whyStill() ? ["", whyStill()] : ["live", "live"]));
}

async function refresh() {
  clearTimeout(timer);
  const turn = ++latest;
  const start = performance.now();
  if (!document.hidden) {
    const late = setTimeout(() => turn === latest && stale("the scheduler does not answer"), PATIENCE);
    try {
      await load(turn);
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
  timer = setTimeout(refresh, 150);
}

function filter() {
  const query = "?" + new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  history.replaceState(null, "", query);
  document.getElementById("json").href = "gang.json" + query;
  refreshSoon();
}

form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", filter);
// Following "Show more" as a link would scroll to the top and end a pause.
main.addEventListener("click", (event) => {
  if (!event.target.matches(".gang-footer a")) return;
  event.preventDefault();
  form.elements.limit.value = new URL(event.target.href).searchParams.get("limit");
  filter();
});
pause.addEventListener("click", () => {
  paused = !paused;
  pause.textContent = paused ? "Resume" : "Pause";
  refresh();
});
addEventListener("resize", refreshSoon);
document.addEventListener("visibilitychange", refresh);
show("live", "live");
document.getElementById("output")?.scrollTo(0, 1e9);
// Only the browser knows its width and its time zone.
refresh();
