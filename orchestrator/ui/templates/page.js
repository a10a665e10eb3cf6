// Keeps the page current, and its ticks in its address. The server writes all the content.
"use strict";

const PERIOD_MS = 2000;
const PATIENCE_MS = 30000;

function copyAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const {name, value} of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
}

// Changes only what differs, so that charts, unfolded notes, selected text and scrolling outlast a refresh.
function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.nodeName === "FIGURE") {
    if (old.dataset.version !== fresh.dataset.version) old.replaceChildren(...fresh.childNodes);
    return copyAttributes(old, fresh);
  }
  copyAttributes(old, fresh);
  const unused = [...old.childNodes];
  const children = [...fresh.childNodes].map(child => {
    const place = unused.findIndex(one => one.nodeName === child.nodeName && one.id === child.id);
    if (place < 0) return child;
    const [kept] = unused.splice(place, 1);
    update(kept, child);
    return kept;
  });
  for (const child of unused) child.remove();
  children.forEach((child, place) => {
    if (old.childNodes[place] !== child) old.insertBefore(child, old.childNodes[place] ?? null);
  });
}

function markStale(why) {
  const banner = document.getElementById("stale");
  banner.hidden = !why;
  banner.textContent = why ? `Not updated since ${document.getElementById("as-of").textContent}. ${why}` : "";
  document.body.classList.toggle("stale", Boolean(why));
  if (why) document.title = "Not updating";
}

// Gives the time to wait before the next, if the server has named one.
async function refresh() {
  const address = location.href;
  let response, text;
  try {
    response = await fetch(address, {headers: {"X-Refresh": "1"}, signal: AbortSignal.timeout(PATIENCE_MS)});
    text = await response.text();
  } catch (error) {
    if (error.name === "TimeoutError") return markStale("sweepctl ui or the tunnel is slow to answer. Trying again.");
    return markStale("The tunnel is down, or sweepctl ui has ended. Trying again.");
  }
  const page = new DOMParser().parseFromString(text, "text/html"), main = page.querySelector("main");
  if (!main) return markStale("sweepctl ui has been started again. Open the address that it printed.");
  // What cannot be read now stays, dimmed. What has been deleted goes.
  if (response.status >= 500) return markStale(main.querySelector(".alert").textContent);
  markStale("");
  document.title = page.title;
  if (address === location.href) update(document.querySelector("main"), main);
  return Number(response.headers.get("X-Rest-Ms"));
}

// A tab that nobody sees asks for nothing, and catches up as soon as it is seen.
async function keepCurrent() {
  let restMs;
  while (document.querySelector("main").hasAttribute("data-live")) {
    await new Promise(resolve => {
      document.onvisibilitychange = resolve;
      if (!document.hidden) setTimeout(resolve, restMs || PERIOD_MS);
    });
    if (!document.hidden) restMs = await refresh();
  }
}

// The address holds the ticks, so that they outlast a reload and the Back button.
document.addEventListener("change", ({target}) => {
  if (target.name === "reference") target.form.submit();
  if (target.name !== "sweep") return;
  const address = new URL(location.href);
  const others = address.searchParams.getAll("sweep").filter(id => id !== target.value);
  address.searchParams.delete("sweep");
  for (const id of target.checked ? [...others, target.value] : others) address.searchParams.append("sweep", id);
  history.replaceState(null, "", address);
});

keepCurrent();
