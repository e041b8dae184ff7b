// Keeps a page current: it asks for the page again, and changes only what differs, so that scrolling,
// focus and open sections stay as they are.
"use strict";

/**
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
 * @param {HTMLElement} main
 * @returns {Promise<string>} Why the page is out of date, if it is.
 */
async function refresh(main) {
  try {
    // A URL may hold a token, which fetch refuses. The browser has kept it.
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

async function keepCurrent() {
  const [main, stale] = [document.querySelector("main"), document.getElementById("stale")];
  let took = 0;
  while (main && stale && Number(main.dataset.refresh) > 0) {
    // A slow server gets a longer rest.
    const pause = Math.max(1000 * Number(main.dataset.refresh), Math.min(10 * took, 10000));
    await new Promise((resume) => setTimeout(resume, pause));
    // Nothing moves under a hand that is selecting text.
    if (document.hidden || !getSelection()?.isCollapsed) continue;
    const began = performance.now();
    stale.textContent = await refresh(main);
    stale.hidden = !stale.textContent;
    took = performance.now() - began;
  }
}

keepCurrent();
