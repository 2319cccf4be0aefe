// Builds elements and updates them in place. A string only ever becomes a text node.

const SVG = "http://www.w3.org/2000/svg";

export const byId = (id) => document.getElementById(id);

/** `html("td.number", {title: "…", "--share": 0.5}, ...children)`; the attributes are optional. */
export function html(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), classes, rest);
}

export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElementNS(SVG, tag), classes, rest);
}

function fill(element, classes, rest) {
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (value === null || value === undefined) continue;
    // The page's security policy forbids style attributes, but not the style object.
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...nodesOf(rest));
  return element;
}

/** Leaves out null and false, so that a child can be `condition && node`. */
function nodesOf(children) {
  return children
    .flat(Infinity)
    .filter((child) => child !== null && child !== undefined && child !== false)
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

/** Gives `parent` these children, keeping the nodes it has: by `data-key`, or else in order. */
export function patch(parent, ...children) {
  const keyOf = (node) => node.dataset?.key;
  const old = [...parent.childNodes];
  const keyed = new Map(old.filter(keyOf).map((node) => [keyOf(node), node]));
  const unkeyed = old.filter((node) => !keyOf(node));
  const wanted = nodesOf(children).map((fresh) => {
    const match = keyOf(fresh) ? keyed.get(keyOf(fresh)) : unkeyed.shift();
    keyed.delete(keyOf(fresh));
    return match?.nodeName === fresh.nodeName ? copyInto(match, fresh) : fresh;
  });
  const kept = new Set(wanted);
  for (const node of old) if (!kept.has(node)) node.remove();
  let place = parent.firstChild;
  for (const node of wanted) {
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
  }
}

function copyInto(node, fresh) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return node;
  }
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue; // the reader opens rows
    if (name === "style") node.style.cssText = fresh.style.cssText;
    else if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  patch(node, [...fresh.childNodes]);
  return node;
}

export function hasSelection(region) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(region);
}

/** Whether moving this list's rows would take one from under the reader. */
export function isInUse(list) {
  const isPointedAt = matchMedia("(hover: hover)").matches && list.querySelector("summary:hover");
  return Boolean(isPointedAt || list.querySelector("details[open], :focus-visible, button:focus"));
}

/** Draws, and scrolls so that a row's pressed button stays under the finger that pressed it. */
export function keepingPlace(draw) {
  const button = document.querySelector("summary button:focus");
  const before = button?.getBoundingClientRect().top;
  draw();
  if (button?.isConnected && before >= 0 && before < innerHeight)
    scrollBy(0, button.getBoundingClientRect().top - before);
}

/** A `patch` that the reader did not ask for: it waits while text in the region is selected. */
export function refresh(region, ...children) {
  if (!hold(region, hasSelection(region))) patch(region, children);
}

/** Marks a region as paused, so that old figures do not pass for live ones. */
export function hold(region, isHeld) {
  region.toggleAttribute("data-held", isHeld);
  return isHeld;
}
