// Draws and plays a vocoder's output: the reference, the backend and their difference.

const TRACK_WIDTH = 672;
const TRACK_HEIGHT = 72;
const SPECTROGRAM_WINDOW_SAMPLES = 256;
const SPECTROGRAM_RANGE_DB = 80;
const audioUrls = []; // object URLs to revoke when the case dialog closes

function decodeBase64(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return bytes;
}

function decodeSamples(text) {
  const bytes = decodeBase64(text);
  return new Float32Array(bytes.buffer, 0, bytes.length >> 2);
}

const findPeak = (samples) => samples.reduce((peak, value) => (Number.isFinite(value) ? Math.max(peak, Math.abs(value)) : peak), 0);

// A column that holds NaN or infinity is filled in red.
function drawWaveform(context, samples) {
  const scale = TRACK_HEIGHT / 2.1 / (findPeak(samples) || 1);
  const samplesPerPixel = samples.length / TRACK_WIDTH;
  for (let x = 0; x < TRACK_WIDTH; x++) {
    const slice = samples.subarray(Math.floor(x * samplesPerPixel), Math.floor((x + 1) * samplesPerPixel) + 1);
    const min = findMin(slice);
    const max = findMax(slice);
    if (Number.isFinite(max - min)) {
      context.fillStyle = "#7db0ff";
      context.fillRect(x, TRACK_HEIGHT / 2 - max * scale, 1, Math.max((max - min) * scale, 1));
    } else {
      context.fillStyle = "#ff8a8a";
      context.fillRect(x, 0, 1, TRACK_HEIGHT);
    }
  }
}

// Returns one magnitude per pixel, by a direct Fourier sum over a Hann window: too small to need an FFT.
function computeSpectrogram(samples) {
  const size = SPECTROGRAM_WINDOW_SAMPLES;
  const angleStep = (2 * Math.PI) / size;
  const cosines = Float32Array.from({ length: size }, (_, n) => Math.cos(n * angleStep));
  const sines = Float32Array.from({ length: size }, (_, n) => Math.sin(n * angleStep));
  const magnitudes = new Float32Array(TRACK_WIDTH * TRACK_HEIGHT);
  for (let x = 0; x < TRACK_WIDTH; x++) {
    const start = Math.round((x * samples.length) / TRACK_WIDTH - size / 2);
    const frame = cosines.map((cosine, n) => (Number.isFinite(samples[start + n]) ? samples[start + n] * (1 - cosine) : 0));
    for (let y = 0; y < TRACK_HEIGHT; y++) {
      const bin = Math.round(((TRACK_HEIGHT - 1 - y) * size) / 2 / TRACK_HEIGHT);
      let real = 0;
      let imaginary = 0;
      for (let n = 0; n < size; n++) {
        real += frame[n] * cosines[(bin * n) % size];
        imaginary += frame[n] * sines[(bin * n) % size];
      }
      magnitudes[y * TRACK_WIDTH + x] = Math.hypot(real, imaginary);
    }
  }
  return magnitudes;
}

function drawSpectrogram(context, samples) {
  const magnitudes = computeSpectrogram(samples);
  const maxMagnitude = findMax(magnitudes) || 1;
  const image = context.createImageData(TRACK_WIDTH, TRACK_HEIGHT);
  magnitudes.forEach((magnitude, index) => {
    const level = Math.max(0, 1 + (20 * Math.log10(magnitude / maxMagnitude)) / SPECTROGRAM_RANGE_DB);
    image.data.set([11 + 330 * level ** 1.5, 13 + 235 * level ** 2.5, 23 + 150 * Math.sin(level * 2.4), 255], index * 4);
  });
  context.putImageData(image, 0, 0);
}

// Encodes 16-bit mono WAV, clipped, so that a faulty kernel's output cannot play above full scale.
function createWavUrl(samples, sampleRate) {
  const encodeText = (text) => new TextEncoder().encode(text);
  const dataBytes = samples.length * 2;
  const pcm = Int16Array.from(samples, (value) => Math.max(-1, Math.min(1, value)) * 32767);
  const parts = [
    encodeText("RIFF"), Uint32Array.of(36 + dataBytes), encodeText("WAVEfmt "), Uint32Array.of(16), Uint16Array.of(1, 1),
    Uint32Array.of(sampleRate, sampleRate * 2), Uint16Array.of(2, 16), encodeText("data"), Uint32Array.of(dataBytes), pcm,
  ];
  const url = URL.createObjectURL(new Blob(parts, { type: "audio/wav" }));
  audioUrls.push(url);
  return url;
}

function releaseAudio() {
  for (const player of document.querySelectorAll("audio")) player.pause();
  for (const url of audioUrls.splice(0)) URL.revokeObjectURL(url);
}

// `audio.reference` and `audio.backend` are indices into `clips`. Only trained weights produce playable speech.
function createAudioSection(clips, audio, isPlayable) {
  const reference = decodeSamples(clips[audio.reference]);
  const backend = decodeSamples(clips[audio.backend]);
  const difference = backend.map((value, index) => value - reference[index]);
  const tracks = Object.entries({ Reference: reference, Backend: backend, Difference: difference }).map(([name, samples]) => {
    const canvas = createHtml("canvas", { width: TRACK_WIDTH, height: TRACK_HEIGHT, role: "img", "aria-label": name });
    const element = createHtml("div", { class: "track" },
      createHtml("div", { class: "spread" }, name, createNote(`peak ${formatNumber(findPeak(samples))}`)),
      canvas,
      isPlayable && createHtml("audio", { controls: "", preload: "none", src: createWavUrl(samples, audio.sample_rate), "aria-label": name }));
    return { element, samples, context: canvas.getContext("2d") };
  });
  const drawTracks = (drawTrack) => {
    for (const { context, samples } of tracks) {
      context.clearRect(0, 0, TRACK_WIDTH, TRACK_HEIGHT);
      drawTrack(context, samples);
    }
  };
  drawTracks(drawWaveform);
  const modeSelect = createHtml("select", { change: () => drawTracks(modeSelect.selectedIndex ? drawSpectrogram : drawWaveform) },
    createHtml("option", {}, "Waveform"), createHtml("option", {}, "Spectrogram"));
  const caption = `${formatDuration((reference.length / audio.sample_rate) * 1000)} at ${formatNumber(audio.sample_rate)} Hz. `
    + `Each plot is scaled to its own peak.${isPlayable ? "" : " The weights are seeded, so there is no speech to play."}`;
  return createSection("Audio", caption, createHtml("label", {}, "Show as", modeSelect), tracks.map(({ element }) => element));
}
