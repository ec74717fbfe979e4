/** The server's audio: mono, 16 bits, 80 ms at a time. */

export const SAMPLE_RATE = 24_000;
export const FRAME_SAMPLES = 1_920;
export const FRAME_SECONDS = FRAME_SAMPLES / SAMPLE_RATE;
export const FULL_SCALE = 32_767;

const QUIET_LEVEL = 0.005;

export function level(samples: Int16Array | Float32Array): number {
  let energy = 0;
  for (const sample of samples) energy += sample * sample;
  return Math.sqrt(energy / (samples.length || 1));
}

export function isQuiet(samples: Int16Array): boolean {
  return level(samples) < QUIET_LEVEL * FULL_SCALE;
}
