const TAPS = 32;
const PHASES = 128;

/** A windowed-sinc resampler. Safari and Firefox can't be relied on to run a microphone at the server's rate. */
export class Resampler {
  private readonly kernels: Float32Array[];
  /** The last `TAPS` samples, twice over, so that they can be read in one run from `oldest`. */
  private readonly history = new Float32Array(2 * TAPS);
  private oldest = 0;
  private position = 1;
  private readonly step: number;

  constructor(from: number, to: number) {
    this.step = from / to;
    const cutoff = 0.9 * Math.min(1, to / from);
    this.kernels = Array.from({ length: PHASES }, (_, phase) =>
      Float32Array.from({ length: TAPS }, (_, tap) => {
        const x = Math.PI * (tap - (TAPS / 2 - 1) - phase / PHASES);
        return (x ? Math.sin(cutoff * x) / x : cutoff) * Math.cos(x / TAPS) ** 2;
      }),
    );
  }

  /** Whether `read` must wait for another `write`. */
  get hungry(): boolean {
    return this.position >= 1;
  }

  write(sample: number) {
    this.history[this.oldest] = sample;
    this.history[this.oldest + TAPS] = sample;
    this.oldest = (this.oldest + 1) % TAPS;
    this.position -= 1;
  }

  read(): number {
    const kernel = this.kernels[Math.floor(this.position * PHASES)];
    let sum = 0;
    for (let tap = 0; tap < TAPS; tap++) sum += (kernel?.[tap] ?? 0) * (this.history[this.oldest + tap] ?? 0);
    this.position += this.step;
    return sum;
  }
}
