//! The lines of `metrics.jsonl` as TensorBoard's events: protocol buffers in checksummed records.

use serde_json::Value;

/// What a file begins with.
pub fn file_header() -> Vec<u8> {
    record(0, &field(3, b"brain.Event:2"))
}

/// Every number in a line, under `train/` or the line's split.
pub fn encode_metrics_line(line: &Value) -> Vec<u8> {
    let scalar = |(name, value): (String, f64)| {
        let tag = format!("{}/{name}", line["split"].as_str().unwrap_or("train"));
        field(1, &[field(1, tag.as_bytes()), vec![2 << 3 | 5], (value as f32).to_le_bytes().to_vec()].concat())
    };
    let values = numbers(line).into_iter().filter(|(name, _)| name != "step").flat_map(scalar);
    record(line["step"].as_u64().unwrap_or(0), &field(5, &Vec::from_iter(values)))
}

/// Those within a value, each by its path.
fn numbers(value: &Value) -> Vec<(String, f64)> {
    let within = |(name, inner): (String, &Value)| match inner.as_f64() {
        Some(number) => vec![(name, number)],
        None => numbers(inner).into_iter().map(|(rest, number)| (format!("{name}/{rest}"), number)).collect(),
    };
    let named = value.as_object().into_iter().flatten().map(|(name, inner)| (name.clone(), inner));
    let listed = value.as_array().into_iter().flatten().enumerate().map(|(index, inner)| (index.to_string(), inner));
    named.chain(listed).flat_map(within).collect()
}

fn varint(value: u64) -> Vec<u8> {
    if value < 0x80 { vec![value as u8] } else { [vec![value as u8 | 0x80], varint(value >> 7)].concat() }
}

fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2], &varint(bytes.len() as u64)[..], bytes].concat()
}

fn record(step: u64, content: &[u8]) -> Vec<u8> {
    let time = jiff::Timestamp::now().as_duration().as_secs_f64().to_le_bytes();
    let event = [&[1 << 3 | 1], &time[..], &[2 << 3], &varint(step), content].concat();
    let masked = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (event.len() as u64).to_le_bytes();
    [&length[..], &masked(&length), &event, &masked(&event)].concat()
}
