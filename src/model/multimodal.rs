//! Checkpoints that hold a text model beside a vision tower. Temper loads the text model under its own names.

/// A `model_type` that wraps a text model, whose fields are under `text_config`.
#[derive(Debug)]
pub struct Multimodal {
    pub model_type: &'static str,
    /// The text model's type, if its config names none.
    pub text_model_type: &'static str,
    pub default_tie_word_embeddings: bool,
    /// What stands for `model.` in the names of the text model's modules once `transformers` has loaded the checkpoint
    /// for generating text. PEFT goes by those names.
    pub module_prefix: &'static str,
}

const WITHIN_WRAPPER: &str = "model.language_model.";

const GEMMA3: Multimodal = Multimodal {
    model_type: "gemma3",
    text_model_type: "gemma3_text",
    default_tie_word_embeddings: true,
    module_prefix: WITHIN_WRAPPER,
};

pub(super) const MULTIMODAL: [Multimodal; 4] = [
    GEMMA3,
    Multimodal { model_type: "lfm2_vl", text_model_type: "lfm2", ..GEMMA3 },
    Multimodal { model_type: "mistral3", text_model_type: "mistral", ..GEMMA3 },
    Multimodal {
        model_type: "qwen3_5",
        text_model_type: "qwen3_5_text",
        default_tie_word_embeddings: false,
        module_prefix: "model.",
    },
];

/// The modules beside a text model. `mtp` is Qwen3.5's head for speculative decoding.
const OTHER_TOWERS: [&str; 4] = ["vision_tower.", "multi_modal_projector.", "visual.", "mtp."];

/// Returns the name that a tensor or module would have in the text model alone, or `None` if it is no part of that.
pub fn text_tower_name(name: &str) -> Option<String> {
    let within_model = name.strip_prefix("model.").unwrap_or(name);
    if OTHER_TOWERS.iter().any(|tower| within_model.starts_with(tower)) {
        return None;
    }
    match name.strip_prefix(WITHIN_WRAPPER) {
        Some(within_text_model) => Some(format!("model.{within_text_model}")),
        None => Some(name.strip_prefix("language_model.").unwrap_or(name).to_owned()),
    }
}
