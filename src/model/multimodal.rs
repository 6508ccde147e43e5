//! Checkpoints that hold a text model beside a vision tower. Temper loads the text model under its own names.

use crate::checkpoint::TEXT_TOWER_PREFIX;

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

const GEMMA3: Multimodal = Multimodal {
    model_type: "gemma3",
    text_model_type: "gemma3_text",
    default_tie_word_embeddings: true,
    module_prefix: TEXT_TOWER_PREFIX,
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
