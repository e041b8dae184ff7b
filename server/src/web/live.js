// Keeps a page current. The script asks for the page again, and changes only what differs, so that scrolling, focus,
// selected text and open sections stay as they are.
"use strict";

/** A request that takes longer than this many milliseconds makes the page say that it is out of date. */
const MAX_SILENCE_MS = 3000;

/**
 * Returns what a node must have in common with another to be updated from it.
 * @param {Node} node
 */
function keyOf(node) {
  return `${node.nodeName}#${node instanceof Element ? node.id : ""}`;
}

/**
 * Changes the node `shown` to match `fresh`, which has the same key.
 * @param {Node} shown
 * @param {Node} fresh
 */
function update(shown, fresh) {
  if (!(shown instanceof Element && fresh instanceof Element)) {
    const isSelected = !getSelection()?.isCollapsed && getSelection()?.containsNode(shown, true);
    if (shown.nodeValue !== fresh.nodeValue && !isSelected) shown.nodeValue = fresh.nodeValue;
  } else if (!shown.isEqualNode(fresh)) {
    for (const name of shown.getAttributeNames()) {
      if (name !== "open" && !fresh.hasAttribute(name)) shown.removeAttribute(name);
    }
    for (const { name, value } of Array.from(fresh.attributes)) {
      if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
    }
    updateChildren(shown, fresh);
  }
}

/**
 * Gives `shown` the children of `fresh`. A child that has an id keeps its node wherever it moves.
 * @param {Element} shown
 * @param {Element} fresh
 */
function updateChildren(shown, fresh) {
  /** @type {Map<string, ChildNode[]>} */
  const unmatched = new Map();
  for (const child of Array.from(shown.childNodes).reverse()) {
    if (!unmatched.get(keyOf(child))?.push(child)) unmatched.set(keyOf(child), [child]);
  }
  const children = Array.from(fresh.childNodes, (child) => {
    const match = unmatched.get(keyOf(child))?.pop();
    if (match) update(match, child);
    return match ?? child;
  });
  unmatched.forEach((nodes) => nodes.forEach((node) => node.remove()));
  let next = shown.firstChild;
  for (const child of children) {
    if (child === next) next = child.nextSibling;
    else shown.insertBefore(child, next);
  }
}

/**
 * Fetches the page again, and updates `main` from it.
 * @param {HTMLElement} main
 * @returns {Promise<string>} The reason why the page is out of date, or an empty text if it is current.
 */
async function refresh(main) {
  try {
    // The URL is rebuilt without any token, since fetch refuses a URL that has one. The browser still sends it.
    const url = location.origin + location.pathname + location.search;
    const response = await fetch(url, { signal: AbortSignal.timeout(20000) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const fresh = page.querySelector("main");
    if (response.status === 401) {
      main.dataset.refresh = "0";
      return "You are no longer signed in";
    }
    // The page of a build that has yet to arrive is a 404 that asks to be refreshed.
    if (!fresh || !(response.ok || Number(fresh.dataset.refresh) > 0)) return `The server answers ${response.status}`;
    const focused = document.activeElement;
    update(main, fresh);
    document.title = page.title;
    // An element loses the focus when it is moved.
    if (focused instanceof HTMLElement && focused !== document.activeElement) focused.focus({ preventScroll: true });
    return "";
  } catch {
    return "The server does not answer";
  }
}

/** Refreshes the page at the interval in its `data-refresh` attribute, until that is zero. */
async function keepCurrent() {
  const [main, stale] = [document.querySelector("main"), document.getElementById("stale")];
  if (!main || !stale) return;
  let [problem, currentAt, lastRefreshMs] = ["", Date.now(), 0];
  setInterval(() => {
    const seconds = Math.round((Date.now() - currentAt) / 1000);
    const age = seconds < 120 ? `${seconds} seconds` : `${Math.round(seconds / 60)} minutes`;
    stale.textContent = problem && `${problem}, so this page is out of date. It is ${age} old.`;
    stale.hidden = !problem;
  }, 500);
  while (Number(main.dataset.refresh) > 0) {
    // The pause grows with the time that the last refresh took, so that a slow server is asked less often.
    const pause = Math.max(1000 * Number(main.dataset.refresh), Math.min(10 * lastRefreshMs, 5000));
    await new Promise((resume) => setTimeout(resume, pause));
    if (document.hidden) continue;
    const began = Date.now();
    const alarm = setTimeout(() => (problem = "The server does not answer"), MAX_SILENCE_MS);
    problem = await refresh(main);
    clearTimeout(alarm);
    lastRefreshMs = Date.now() - began;
    if (!problem) currentAt = Date.now();
  }
}

keepCurrent();
