// Keeps a page current. The script asks for the page again, and changes only what differs, so that scrolling,
// focus and open sections stay as they are.
"use strict";

/**
 * Changes the node `shown` to match `fresh`. A section that the user has opened stays open.
 * @param {Node} shown
 * @param {Node} fresh
 */
function update(shown, fresh) {
  if (shown.nodeName !== fresh.nodeName) {
    shown.parentNode?.replaceChild(fresh, shown);
  } else if (!(shown instanceof Element && fresh instanceof Element)) {
    if (shown.nodeValue !== fresh.nodeValue) shown.nodeValue = fresh.nodeValue;
  } else if (!shown.isEqualNode(fresh)) {
    for (const name of shown.getAttributeNames()) {
      if (name !== "open" && !fresh.hasAttribute(name)) shown.removeAttribute(name);
    }
    for (const { name, value } of Array.from(fresh.attributes)) {
      if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
    }
    const [before, after] = [Array.from(shown.childNodes), Array.from(fresh.childNodes)];
    after.forEach((child, index) => (index < before.length ? update(before[index], child) : shown.append(child)));
    before.slice(after.length).forEach((child) => child.remove());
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
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
    if (response.status === 401) main.dataset.refresh = "0";
    if (!response.ok || !fresh) return `The server answers ${response.status}, so this page is out of date. Reload it.`;
    update(main, fresh);
    return "";
  } catch {
    return "The server does not answer, so this page is out of date. Trying again.";
  }
}

/** Refreshes the page at the interval in its `data-refresh` attribute, until that is zero. */
async function keepCurrent() {
  const [main, stale] = [document.querySelector("main"), document.getElementById("stale")];
  let lastRefreshMs = 0;
  while (main && stale && Number(main.dataset.refresh) > 0) {
    // The pause grows with the time that the last refresh took, so that a slow server is asked less often.
    const pause = Math.max(1000 * Number(main.dataset.refresh), Math.min(10 * lastRefreshMs, 10000));
    await new Promise((resume) => setTimeout(resume, pause));
    // The page is left alone while it is hidden, or while the user has text selected.
    if (document.hidden || !getSelection()?.isCollapsed) continue;
    const began = performance.now();
    stale.textContent = await refresh(main);
    stale.hidden = !stale.textContent;
    lastRefreshMs = performance.now() - began;
  }
}

keepCurrent();
