// Keeps a live page current, and draws the figures that the server describes. The server writes all other content.
"use strict";

const PERIOD_MS = 2000;
const PATIENCE_MS = 15000;
const vegaAddress = document.currentScript.dataset.vega;
const drawn = new WeakMap();
let vegaLoading;

function loadVega() {
  vegaLoading ??= new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), {src: vegaAddress, onload: resolve});
    script.onerror = () => {
      vegaLoading = undefined;
      script.remove();
      reject(new Error("the library that draws it did not load"));
    };
    document.head.append(script);
  });
  return vegaLoading;
}

// A chart is drawn out of sight and then swapped in, so that it neither flickers nor moves the page.
async function draw(figure) {
  const before = drawn.get(figure), text = figure.dataset.spec;
  if (before?.text === text) return;
  const sheet = document.createElement("div");
  try {
    await loadVega();
    drawn.set(figure, {text, chart: await vegaEmbed(sheet, JSON.parse(text), {renderer: "svg", actions: false})});
  } catch (error) {
    sheet.textContent = `This chart is missing: ${error.message}.`;
    drawn.delete(figure);
  }
  figure.replaceChildren(sheet);
  before?.chart.finalize();
}

async function drawAll() {
  for (const figure of document.querySelectorAll("figure[data-spec]")) await draw(figure);
}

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
  copyAttributes(old, fresh);
  if (old.hasAttribute("data-spec")) return;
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

async function refresh() {
  let response, text;
  try {
    response = await fetch(location.href, {headers: {"X-Refresh": "1"}, signal: AbortSignal.timeout(PATIENCE_MS)});
    text = await response.text();
  } catch {
    return markStale("The tunnel is down, or sweepctl ui has ended. Trying again.");
  }
  const page = new DOMParser().parseFromString(text, "text/html"), main = page.querySelector("main");
  if (!main) return markStale("sweepctl ui has been started again. Open the address that it printed.");
  if (!response.ok) return markStale(main.querySelector(".alert").textContent);
  markStale("");
  document.title = page.title;
  update(document.querySelector("main"), main);
  await drawAll();
}

// A tab that nobody sees asks for nothing, and catches up as soon as it is seen.
async function keepCurrent() {
  await drawAll();
  while (document.querySelector("main").hasAttribute("data-live")) {
    await new Promise(resolve => {
      document.onvisibilitychange = resolve;
      if (!document.hidden) setTimeout(resolve, PERIOD_MS);
    });
    if (!document.hidden) await refresh();
  }
}

keepCurrent();
