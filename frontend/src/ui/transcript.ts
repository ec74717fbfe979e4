import type { Segment, ToolCall } from "../events";
import { clock, element, write } from "./dom";

const NAMES = { agent: "Agent", user: "You" };
const TOOL_STATUSES = { confirming: "waiting for your yes", running: "running", done: "done", failed: "failed" };
const NEAR_END_PIXELS = 48;

interface Entry {
  row: HTMLElement;
  heading: HTMLElement;
  body: HTMLElement;
}

/** Both sides' words and the tool calls, kept across calls until the page is closed. */
export class Transcript {
  private readonly log = element("transcript");
  private readonly download = element<HTMLButtonElement>("download");
  private readonly entries = new Map<string, Entry>();
  private calls = 0;
  private following = true;

  constructor() {
    this.download.onclick = () => this.save();
    this.log.onscroll = () => {
      this.following = this.log.scrollHeight - this.log.scrollTop - this.log.clientHeight < NEAR_END_PIXELS;
    };
    new ResizeObserver(() => this.follow()).observe(this.log);
  }

  beginCall() {
    this.calls++;
    if (this.entries.size) this.note("New call");
  }

  endCall() {
    for (const { row } of this.entries.values()) row.removeAttribute("aria-busy");
  }

  segment({ segment_id, role, text, final, time }: Segment) {
    this.show(segment_id, role, `${NAMES[role]} · ${clock(time)}`, text, !final);
  }

  toolCall(call: ToolCall) {
    const text = `${call.name}(${call.arguments})${call.result ? `\n→ ${call.result}` : ""}`;
    this.show(call.id, "tool", `Tool, ${TOOL_STATUSES[call.status]} · ${clock(call.time)}`, text, false);
  }

  note(text: string) {
    if (this.log.lastElementChild?.textContent !== text)
      this.show(`note ${performance.now()}`, "note", "", text, false);
  }

  /** Empty text withdraws the entry, as when a recogniser finds that it heard only noise. */
  private show(id: string, kind: string, heading: string, text: string, forming: boolean) {
    const key = `${this.calls} ${id}`;
    if (text) {
      const entry = this.entries.get(key) ?? this.add(key, kind);
      entry.row.setAttribute("aria-busy", String(forming));
      write(entry.heading, heading);
      write(entry.body, text);
    } else {
      this.entries.get(key)?.row.remove();
      this.entries.delete(key);
    }
    this.download.disabled = !this.entries.size;
    this.follow();
  }

  private add(key: string, kind: string): Entry {
    const row = this.log.appendChild(document.createElement("div"));
    const heading = row.appendChild(document.createElement("small"));
    const body = row.appendChild(document.createElement("p"));
    row.className = `entry ${kind}`;
    row.setAttribute("aria-atomic", "true");
    body.dir = "auto";
    const entry = { row, heading, body };
    this.entries.set(key, entry);
    return entry;
  }

  private follow() {
    if (this.following) this.log.scrollTop = this.log.scrollHeight;
  }

  private save() {
    const entries = [...this.entries.values()].map(({ heading, body }) =>
      `${heading.textContent}\n${body.textContent}`.trim(),
    );
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([`${entries.join("\n\n")}\n`], { type: "text/plain;charset=utf-8" }));
    link.download = `kame-${new Date().toISOString().slice(0, 16).replace(/[T:]/g, "-")}.txt`;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  }
}
