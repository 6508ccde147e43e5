//! Which tensors of a multimodal checkpoint belong to its text model.

/// What the names of the text model's modules begin with, once `transformers` has loaded a multimodal model.
pub const TEXT_TOWER_PREFIX: &str = "model.language_model.";

/// The modules beside a text model. `mtp` is Qwen3.5's head for speculative decoding.
const OTHER_TOWERS: [&str; 4] = ["vision_tower.", "multi_modal_projector.", "visual.", "mtp."];

/// Returns the name that a tensor or module would have in the text model alone, or `None` if it is no part of that.
pub fn text_tower_name(name: &str) -> Option<String> {
    let within_model = name.strip_prefix("model.").unwrap_or(name);
    if OTHER_TOWERS.iter().any(|tower| within_model.starts_with(tower)) {
        return None;
    }
    match name.strip_prefix(TEXT_TOWER_PREFIX) {
        Some(within_text_model) => Some(format!("model.{within_text_model}")),
        None => Some(name.strip_prefix("language_model.").unwrap_or(name).to_owned()),
    }
}
