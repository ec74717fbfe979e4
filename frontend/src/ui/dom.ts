export function element<Kind extends HTMLElement = HTMLElement>(id: string): Kind {
  const found = document.getElementById(id);
  if (!found) throw new Error(`The page has no #${id}`);
  return found as Kind;
}

/** All text from outside goes in through here, so it is never markup. Unchanged text isn't announced again. */
export function write(target: Element, text: string) {
  if (target.textContent !== text) target.textContent = text;
}

export function clock(seconds: number): string {
  return `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
}
