import { FULL_SCALE, isQuiet, SAMPLE_RATE } from "./samples";

const STEP = 0.02 * SAMPLE_RATE;
const LEAST_CUSHION = 2 * STEP;
const MOST_CUSHION = 10 * STEP;
/** More than this is given up as soon as the buffer has not run low for `CALM_FRAMES`. */
const LASTING_CUSHION = 4 * STEP;
const CALM_FRAMES = 12;
/** Speech is dropped only from a backlog longer than this. */
const MOST_WAITING = 2 * SAMPLE_RATE;

/** A jitter buffer whose cushion grows with each dropout, and which catches up during pauses. */
export class Playout {
  dropouts = 0;
  /** Samples not yet played. */
  waiting = 0;
  private readonly pieces: Int16Array[] = [];
  private played = 0;
  private cushion = LEAST_CUSHION;
  private calm = 0;
  private speaking = false;

  push(frame: Int16Array) {
    const quiet = isQuiet(frame);
    this.calm = this.waiting < STEP ? 0 : this.calm + 1;
    if (!this.waiting) {
      if (this.speaking && !quiet) {
        this.dropouts++;
        this.cushion = Math.min(this.cushion + STEP, MOST_CUSHION);
      }
      this.add(new Int16Array(this.cushion));
    }
    const excess = this.waiting - this.cushion;
    const spare = this.calm > CALM_FRAMES && this.cushion > LASTING_CUSHION;
    if (quiet) this.cushion = Math.max(this.cushion - (spare ? STEP : 1), LEAST_CUSHION);
    if (this.waiting < MOST_WAITING)
      this.add(quiet && !this.speaking && excess > STEP ? frame.subarray(excess) : frame);
    this.speaking = !quiet;
  }

  next(): number {
    const piece = this.pieces[0];
    if (!piece) return 0;
    const sample = piece[this.played++] ?? 0;
    this.waiting--;
    if (this.played === piece.length) {
      this.pieces.shift();
      this.played = 0;
    }
    return sample / FULL_SCALE;
  }

  private add(piece: Int16Array) {
    if (!piece.length) return;
    this.pieces.push(piece);
    this.waiting += piece.length;
  }
}
