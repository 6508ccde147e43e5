//! Plans a GGUF export, writes its two files, and reads the weights back for scoring.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use super::architecture::Architecture;
use super::file::{GgufWriter, Header, MODEL_FILE, Metadata, TensorInfo};
use super::rstrip;
use super::tensor_layout::tensors;
use super::tensor_part::TensorPart;
use super::tensor_type::Quantization;
use crate::backend::HostData;
use crate::checkpoint::{LazyTensor, Weights};
use crate::export::exporter::{Exporter, USE_MERGED_HELP};
use crate::export::tensors::{ExportedTensor, squared_distance};
use crate::util::error::{Error, Result};
use crate::util::files::write_atomically;

const MODELFILE: &str = "Modelfile";

/// All of a GGUF export but the values of its weights.
pub struct GgufPlan {
    header: Header,
    /// The values of each of the first `num_rope_tensors` tensors.
    rope_divisors: Vec<f32>,
    num_rope_tensors: usize,
    parts: Vec<PlacedPart>,
    modelfile: String,
}

/// A parameter and its place in the file.
#[derive(Clone)]
struct PlacedPart {
    part: TensorPart,
    tensor_type: Quantization,
    offset: usize,
}

impl Exporter<'_> {
    /// Plans a file that calls its model `name`. Returns an error if llama.cpp would not compute what the model does.
    pub fn plan_gguf(&self, name: &str, quantization: Quantization) -> Result<GgufPlan> {
        let config = &self.files.config;
        let architecture = Architecture::of(config).map_err(|feature| {
            let problem = format!("it cannot be written as GGUF, since llama.cpp does not implement {feature}");
            Error::input(self.files.source.name(), problem, USE_MERGED_HELP)
        })?;
        let context_length = architecture.context_length(config);
        if context_length < config.max_position_embeddings {
            self.monitor.warning(&format!(
                "llama.cpp does not implement {} for this model, so the file limits the context to {context_length} tokens",
architecture.context_limit(config)
            ));
        }

        let vocabulary = self.gguf_vocabulary()?;
        let mut metadata = Metadata::default();
        metadata.add("general.architecture", architecture.name);
        metadata.add("general.type", "model");
        metadata.add("general.name", rstrip::model_name(name, vocabulary.strips_whitespace).as_str());
        metadata.add("general.file_type", quantization.file_type());
        metadata.add("general.quantization_version", 2_u32);
        architecture.add_metadata(config, &mut metadata);
        let modelfile = self.describe_prompting(&vocabulary, &mut metadata)?;

        let tensors = tensors(config, &architecture, quantization);
        let (rope_divisors, rope_names) = architecture.rope_divisors(config);
        let rope_info = |name: &&str| TensorInfo {
            name: (*name).to_owned(),
            shape: vec![rope_divisors.len()],
            tensor_type: Quantization::F32,
        };
        let rope_infos: Vec<TensorInfo> = rope_names.iter().map(rope_info).collect();
        let infos: Vec<&TensorInfo> = rope_infos.iter().chain(tensors.iter().map(|tensor| &tensor.info)).collect();
        let header = Header::new(&metadata, &infos);
        let num_fallbacks = infos.iter().filter(|info| info.tensor_type == Quantization::F16).count();
        if quantization != Quantization::F16 && num_fallbacks > 0 {
            self.monitor
                .note(&format!("note: {num_fallbacks} matrices stay in f16, since their rows are no multiple of 32"));
        }

        let mut parts = Vec::new();
        for (tensor, &start) in tensors.iter().zip(&header.tensor_offsets[rope_infos.len()..]) {
            let tensor_type = tensor.info.tensor_type;
            for (index, part) in tensor.parts.iter().enumerate() {
                let offset = start + index * tensor_type.num_bytes(part.num_elements());
                parts.push(PlacedPart { part: part.clone(), tensor_type, offset });
            }
        }
        Ok(GgufPlan { header, rope_divisors, num_rope_tensors: rope_names.len(), parts, modelfile })
    }

    /// Writes the model and its Modelfile to `folder`, and returns the relative error of the adapter's change.
    pub fn write_gguf(&self, plan: &GgufPlan, folder: &Path) -> Result<f64> {
        write_atomically(&folder.join(MODELFILE), plan.modelfile.as_bytes())?;
        self.copy_license(folder)?;
        let mut writer = GgufWriter::new(&folder.join(MODEL_FILE), &plan.header)?;
        for &offset in &plan.header.tensor_offsets[..plan.num_rope_tensors] {
            writer.write_at(offset, &Quantization::F32.encode(&plan.rope_divisors))?;
        }
        let write = |placed: &PlacedPart, bytes: Vec<u8>| writer.write_at(placed.offset, &bytes);
        let relative_error = self.compute_tensors(&plan.parts, |placed| self.encode_part(placed), write)?;
        writer.finish()?;
        Ok(relative_error)
    }

    fn encode_part(&self, PlacedPart { part, tensor_type, .. }: &PlacedPart) -> Result<ExportedTensor<Vec<u8>>> {
        let base = self.base_tensor(&part.param)?;
        let adapted = self.adapted_values(&part.param, &base)?;
        let base = part.to_file_order(&base.to_f32());
        let adapted = adapted.map(|adapted| part.to_file_order(&adapted));
        let squared_change = adapted.as_ref().map(|adapted| squared_distance(&base, adapted));
        let exact = adapted.unwrap_or(base);
        let bytes = tensor_type.encode(&exact);
        let squared_error = squared_distance(&tensor_type.decode(&bytes), &exact);
        if !squared_error.is_finite() {
            let problem =
                format!("the tensor `{}` has values beyond the range of {}", part.param.name, tensor_type.name());
            return Err(Error::input("--quantize", problem, "use bf16 or f32"));
        }
        Ok(match squared_change {
            Some(squared_change) => ExportedTensor { values: bytes, squared_error, squared_change },
            None => ExportedTensor::unmeasured(bytes),
        })
    }
}

impl GgufPlan {
    /// Returns the weights that the file at `path` holds, under the model's own names. They are read on demand.
    pub fn read_weights(&self, path: &Path) -> Weights {
        let mut parts_by_name: BTreeMap<String, Vec<PlacedPart>> = BTreeMap::new();
        for placed in &self.parts {
            parts_by_name.entry(placed.part.param.name.clone()).or_default().push(placed.clone());
        }
        let mut tensors = BTreeMap::new();
        for (name, parts) in parts_by_name {
            let shape = parts[0].part.param.shape.clone();
            let file = path.to_owned();
            let load =
                move || read_param(&parts, &file).map(HostData::F32).map_err(|cause| Error::reading(&file, &cause));
            tensors.insert(name, LazyTensor::from_fn(path, shape, load));
        }
        Weights::new(path, tensors)
    }
}

/// Reads the parameter that all of `parts` belong to.
fn read_param(parts: &[PlacedPart], path: &Path) -> std::io::Result<Vec<f32>> {
    let mut values = vec![0.0; parts[0].part.param.num_elements()];
    let mut file = File::open(path)?;
    for PlacedPart { part, tensor_type, offset } in parts {
        let mut bytes = vec![0; tensor_type.num_bytes(part.num_elements())];
        file.seek(SeekFrom::Start(*offset as u64))?;
        file.read_exact(&mut bytes)?;
        part.restore(&tensor_type.decode(&bytes), &mut values);
    }
    Ok(values)
}
