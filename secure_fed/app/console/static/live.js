// Keeps the parts of a page that are marked data-live up to date. Every page works without this.
// A part is replaced only when it has changed, and never while someone is typing in it.
const shown = new Map([...document.querySelectorAll("[data-live]")].map(part => [part.id, part.innerHTML]));

function replace(part, fresh) {
  const focused = part.contains(document.activeElement) ? document.activeElement : null;
  const open = [...part.querySelectorAll("details[open]")].map(details => details.id);
  shown.set(part.id, fresh.innerHTML);
  if (part.id === "head") document.querySelector("[role=status]")?.remove();  // it is overtaken
  part.replaceChildren(...fresh.childNodes);
  for (const details of part.querySelectorAll("details")) details.open = open.includes(details.id);
  if (focused) {
    const same = [...part.querySelectorAll(focused.tagName)].find(
      other => other.getAttribute("href") === focused.getAttribute("href") &&
        (other.href || other.textContent === focused.textContent));
    part.tabIndex = -1;
    (same || part).focus({preventScroll: true});
  }
}

async function refresh() {
  const reply = await fetch(location.href, {headers: {"X-Refresh": "1"}});
  if (!reply.ok || reply.redirected) throw new Error("no page");
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  for (const [id, html] of shown) {
    const part = document.getElementById(id), fresh = page.getElementById(id);
    const isTyping = part.contains(document.activeElement) && document.activeElement.matches("input");
    if (fresh && fresh.innerHTML !== html && !isTyping) replace(part, fresh);
  }
}

async function keepFresh() {
  if (!document.hidden) {
    document.getElementById("stale").hidden = await refresh().then(() => true, () => false);
  }
  setTimeout(keepFresh, 2000);
}

if (document.querySelector("main [data-live]:not(#trouble)")) setTimeout(keepFresh, 2000);
