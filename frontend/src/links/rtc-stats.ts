import { FRAME_SECONDS } from "../audio/samples";
import type { Quality } from "./link";

/** Turns the browser's running totals into the delay of the moment. */
export class RtcStats {
  private buffered = 0;
  private emitted = 0;

  read(report: RTCStatsReport, serverSeconds?: number): Quality | undefined {
    let inbound: RTCInboundRtpStreamStats | undefined;
    let roundTrip = 0;
    report.forEach((stats) => {
      if (stats.type === "inbound-rtp" && stats.kind === "audio") inbound = stats;
      if (stats.type === "candidate-pair" && stats.nominated) roundTrip = stats.currentRoundTripTime ?? roundTrip;
    });
    const { jitterBufferDelay = 0, jitterBufferEmittedCount = 0, concealmentEvents = 0 } = inbound ?? {};
    if (jitterBufferEmittedCount <= this.emitted) return undefined;
    const buffer = (jitterBufferDelay - this.buffered) / (jitterBufferEmittedCount - this.emitted);
    this.buffered = jitterBufferDelay;
    this.emitted = jitterBufferEmittedCount;
    return {
      delaySeconds: roundTrip + (serverSeconds ?? FRAME_SECONDS) + buffer,
      whole: serverSeconds !== undefined,
      dropouts: concealmentEvents,
    };
  }
}
