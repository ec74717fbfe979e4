import type { Info, Query, TransportName } from "./api";
import { Sound } from "./audio/sound";
import type { CallEvent } from "./events";
import type { Link, LinkContext } from "./links/link";
import { LiveKitLink } from "./links/livekit";
import { SocketLink } from "./links/socket";
import { WebRtcLink } from "./links/webrtc";
import { asProblem, Problem } from "./problems";

const LINKS = { livekit: LiveKitLink, webrtc: WebRtcLink, websocket: SocketLink };
/** How long each gets to connect while there is another to try. */
const PATIENCE_MS = { livekit: 8_000, webrtc: 2_300, websocket: 0 };
const LAST_PATIENCE_MS = 20_000;
const CLOSE_MS = 500;

export interface CallPlan {
  info: Info;
  transports: TransportName[];
  microphone: string;
  query: Query;
}

export interface CallListener {
  ready(transport: TransportName): void;
  event(event: CallEvent): void;
  /** Called once, with no problem if the person hung up. */
  ended(problem?: Problem): void;
}

/** One call, over the first transport that connects. */
export class Call {
  readonly sound = new Sound();
  link?: Link;
  private attempt = new AbortController();
  private over = false;

  constructor(private readonly listener: CallListener) {
    this.sound.onMicrophoneLost = () => void this.useMicrophone("").catch((error) => this.end(asProblem(error)));
  }

  async start(plan: CallPlan) {
    try {
      await this.sound.openMicrophone(plan.microphone);
      for (const name of plan.transports) {
        const last = name === plan.transports.at(-1);
        if (this.over || (await this.connect(name, plan, last ? LAST_PATIENCE_MS : PATIENCE_MS[name]))) return;
        // The slot must be free before the next transport asks for it.
        await this.closeLink();
      }
      this.end(new Problem("no_connection"));
    } catch (error) {
      this.end(asProblem(error));
    }
  }

  async useMicrophone(deviceId: string) {
    await this.sound.openMicrophone(deviceId);
    await this.link?.useMicrophone(this.sound.microphone);
  }

  end(problem?: Problem) {
    if (this.over) return;
    this.over = true;
    void this.closeLink();
    this.sound.close();
    this.listener.ended(problem);
  }

  /** False if another transport is worth trying. A refusal, such as a full server, would be the same on all. */
  private connect(name: TransportName, plan: CallPlan, patience: number): Promise<boolean> {
    this.attempt = new AbortController();
    const { signal } = this.attempt;
    return new Promise((resolve) => {
      let connected = false;
      const fail = (problem: Problem) => {
        if (signal.aborted) return;
        const final = connected || !["lost", "offline", "no_connection"].includes(problem.code);
        if (final) this.end(problem);
        resolve(final);
      };
      const context: LinkContext = {
        ...plan,
        sound: this.sound,
        signal,
        connected: () => {
          connected = true;
          resolve(true);
        },
        emit: (event) => {
          if (signal.aborted) return;
          if (event.type === "error") fail(new Problem(event.code, event.message));
          else if (event.type === "ready") this.listener.ready(name);
          else this.listener.event(event);
        },
      };
      setTimeout(() => resolve(false), patience);
      this.link = new LINKS[name](context);
      this.link.open().catch((error) => fail(asProblem(error)));
    });
  }

  private async closeLink() {
    const link = this.link;
    this.link = undefined;
    this.attempt.abort();
    // If the server can't be told, it finds out for itself.
    await Promise.race([link?.close().catch(() => {}), new Promise((resolve) => setTimeout(resolve, CLOSE_MS))]);
  }
}
