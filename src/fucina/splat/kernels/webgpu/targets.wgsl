// The step's photograph: four planes of bytes, not premultiplied.

fn target_channel(channel: u32, pixel: u32) -> f32 {
    let byte = (4 * u32(op.step[0].target_) + channel) * op.rows * op.pitch + pixel;
    return f32(extractBits(op.targets[byte / 4], 8 * (byte % 4), 8)) * (1.0 / 255);
}
