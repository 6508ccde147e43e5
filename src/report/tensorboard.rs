//! Encodes the lines of `metrics.jsonl` as a TensorBoard event file.
//!
//! The file is a series of TFRecords, each of which holds one `Event` protocol buffer. Only these fields are written:
//!
//! ```text
//! message Event   { double wall_time = 1; int64 step = 2; string file_version = 3; Summary summary = 5; }
//! message Summary { repeated Value value = 1; }
//! message Value   { string tag = 1; float simple_value = 2; }
//! ```

use serde_json::Value;

const EVENT_WALL_TIME: u8 = 1;
const EVENT_STEP: u8 = 2;
const EVENT_FILE_VERSION: u8 = 3;
const EVENT_SUMMARY: u8 = 5;
const SUMMARY_VALUE: u8 = 1;
const VALUE_TAG: u8 = 1;
const VALUE_SIMPLE_VALUE: u8 = 2;

/// Returns the record with which an event file begins.
pub fn file_header() -> Vec<u8> {
    let mut event = new_event(0);
    event.bytes_field(EVENT_FILE_VERSION, b"brain.Event:2");
    tf_record(&event.bytes)
}

/// Returns a record with a scalar for every number in a line of `metrics.jsonl`. Their tags begin with the line's
/// split, or with `train` if it has none.
pub fn encode_metrics_line(line: &Value) -> Vec<u8> {
    let split = line["split"].as_str().unwrap_or("train");
    let mut summary = Message::default();
    for (name, value) in line.as_object().into_iter().flatten() {
        if name != "step" {
            add_scalars(&mut summary, &format!("{split}/{name}"), value);
        }
    }
    let mut event = new_event(line["step"].as_u64().unwrap_or(0));
    event.bytes_field(EVENT_SUMMARY, &summary.bytes);
    tf_record(&event.bytes)
}

/// Adds every number within `value` to `summary`, tagged with `tag` and then the keys and indices that lead to it.
fn add_scalars(summary: &mut Message, tag: &str, value: &Value) {
    if let Some(number) = value.as_f64() {
        let mut scalar = Message::default();
        scalar.bytes_field(VALUE_TAG, tag.as_bytes());
        scalar.float_field(VALUE_SIMPLE_VALUE, number as f32);
        summary.bytes_field(SUMMARY_VALUE, &scalar.bytes);
    } else if let Some(object) = value.as_object() {
        for (key, inner) in object {
            add_scalars(summary, &format!("{tag}/{key}"), inner);
        }
    } else if let Some(array) = value.as_array() {
        for (index, inner) in array.iter().enumerate() {
            add_scalars(summary, &format!("{tag}/{index}"), inner);
        }
    }
}

/// Begins an `Event` at the present time.
fn new_event(step: u64) -> Message {
    let mut event = Message::default();
    event.double_field(EVENT_WALL_TIME, jiff::Timestamp::now().as_duration().as_secs_f64());
    event.varint_field(EVENT_STEP, step);
    event
}

/// Frames `data` as a TFRecord: its length and then the data, each followed by its checksum.
fn tf_record(data: &[u8]) -> Vec<u8> {
    let masked_crc = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &masked_crc(&length), data, &masked_crc(data)].concat()
}

/// A protocol buffer that is being written.
#[derive(Default)]
struct Message {
    bytes: Vec<u8>,
}

enum WireType {
    Varint = 0,
    Fixed64 = 1,
    LengthDelimited = 2,
    Fixed32 = 5,
}

impl Message {
    fn varint_field(&mut self, field: u8, value: u64) {
        self.key(field, WireType::Varint);
        self.varint(value);
    }

    fn double_field(&mut self, field: u8, value: f64) {
        self.key(field, WireType::Fixed64);
        self.bytes.extend(value.to_le_bytes());
    }

    fn float_field(&mut self, field: u8, value: f32) {
        self.key(field, WireType::Fixed32);
        self.bytes.extend(value.to_le_bytes());
    }

    /// Writes a string or an embedded message.
    fn bytes_field(&mut self, field: u8, value: &[u8]) {
        self.key(field, WireType::LengthDelimited);
        self.varint(value.len() as u64);
        self.bytes.extend(value);
    }

    fn key(&mut self, field: u8, wire_type: WireType) {
        self.varint(u64::from(field) << 3 | wire_type as u64);
    }

    /// Writes seven bits to a byte, the lowest first. The top bit of a byte says that more follow.
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.bytes.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.bytes.push(value as u8);
    }
}
