import type { Draft } from "../events";
import { element, write } from "./dom";

/** The oracle's latest draft, under the one that it replaced. */
export class Drafts {
  private id = "";
  private count = 0;

  constructor() {
    this.reset();
  }

  /** The next draft answers something new, so it replaces nothing. */
  answered() {
    this.count = 0;
  }

  reset() {
    this.id = "";
    this.count = 0;
    for (const id of ["replaced-draft", "draft-heard", "draft-count"]) write(element(id), "");
    write(element("draft"), "While you speak, a language model drafts the answer here.");
  }

  show(draft: Draft) {
    if (!draft.text) return;
    if (draft.id !== this.id) {
      this.id = draft.id;
      write(element("replaced-draft"), this.count ? element("draft").textContent : "");
      write(element("draft-count"), `draft ${++this.count}`);
    }
    write(element("draft-heard"), draft.heard && `heard “${draft.heard}”`);
    write(element("draft"), draft.text);
  }
}
