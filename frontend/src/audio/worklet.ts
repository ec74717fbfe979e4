/** On the audio thread: the microphone becomes frames for the server, and its frames become sound. */

import { Playout } from "./playout";
import { Resampler } from "./resampler";
import { FRAME_SAMPLES, FULL_SCALE, SAMPLE_RATE } from "./samples";

declare const sampleRate: number;
declare const AudioWorkletProcessor: new () => { readonly port: MessagePort };
declare function registerProcessor(name: string, processor: unknown): void;

/** A frame from the microphone, or how long the server's last frame had to wait. */
export type Report = { frame: Int16Array } | { waitingSeconds: number; dropouts: number };

class Processor extends AudioWorkletProcessor {
  private readonly down = new Resampler(sampleRate, SAMPLE_RATE);
  private readonly up = new Resampler(SAMPLE_RATE, sampleRate);
  private readonly playout = new Playout();
  private readonly frame = new Int16Array(FRAME_SAMPLES);
  private filled = 0;

  constructor() {
    super();
    this.port.onmessage = ({ data }: MessageEvent<Int16Array>) => {
      this.playout.push(data);
      const waitingSeconds = Math.max(this.playout.waiting - data.length, 0) / SAMPLE_RATE;
      this.report({ waitingSeconds, dropouts: this.playout.dropouts });
    };
  }

  process(inputs: Float32Array[][], outputs: Float32Array[][]): boolean {
    const input = inputs[0]?.[0];
    const output = outputs[0]?.[0] ?? [];
    for (let index = 0; index < output.length; index++) {
      // With no input, as between two microphones, silence keeps the model's clock running.
      this.down.write(input?.[index] ?? 0);
      while (!this.down.hungry) this.capture(this.down.read());
      while (this.up.hungry) this.up.write(this.playout.next());
      output[index] = this.up.read();
    }
    return true;
  }

  private capture(sample: number) {
    this.frame[this.filled++] = Math.round(Math.max(-1, Math.min(1, sample)) * FULL_SCALE);
    if (this.filled === FRAME_SAMPLES) {
      this.report({ frame: this.frame });
      this.filled = 0;
    }
  }

  private report(report: Report) {
    this.port.postMessage(report);
  }
}

registerProcessor("kame", Processor);
