//! The names that PEFT gives its tensors and their file.

/// The file of the LoRA's tensors.
pub const TENSORS_FILE: &str = "adapter_model.safetensors";
/// What PEFT puts before the model's own name for a module.
pub const PREFIX: &str = "base_model.model.";

/// Returns the name of a module's `A`, which is `[rank, in_features]`.
pub fn lora_a_name(module: &str) -> String {
    format!("{PREFIX}{module}.lora_A.weight")
}

/// Returns the name of a module's `B`, which is `[out_features, rank]`.
pub fn lora_b_name(module: &str) -> String {
    format!("{PREFIX}{module}.lora_B.weight")
}
