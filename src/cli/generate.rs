//! `temper generate`.

use std::path::PathBuf;

use clap::Args;

use super::flags::{
    AsTrainedArgs, DispatchArgs, KvCacheArgs, ModelArgs, ParallelismArgs, ReplyFormatArgs, SteeringArgs, precision_for,
};
use super::terminal::Terminal;
use super::text::json_lines;
use crate::adapter::Adapter;
use crate::api::generation_sweep::{AdapterChoice, GenerationSweep, Prompting, SweepReply};
use crate::api::overrides::{FormatOverrides, non_empty};
use crate::api::prompt::PromptInput;
use crate::api::row_input::read_input;
use crate::api::{Model, model_source};
use crate::data::{BadRows, Row, RowTemplate, read_rows};
use crate::generate::FinishReason;
use crate::pretrained::ModelFiles;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

#[derive(Args)]
pub struct GenerateArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub dispatch: DispatchArgs,
    /// The user's turn
    #[arg(required_unless_present = "input", conflicts_with = "input")]
    pub prompt: Option<String>,
    /// Rows with `prompt`, `messages`, or the columns that the adapter was trained on
    #[arg(long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// Continue the text as it is, without the chat template or anything of the adapter's prompt
    #[arg(long, conflicts_with_all = ["system", "as_trained"])]
    pub raw: bool,
    #[command(flatten)]
    pub prompting: AsTrainedArgs,
    /// A system turn for conversations that have none
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    /// The start of the reply
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prefill: Option<String>,
    /// Allow only these replies; repeat it for each
    #[arg(long, value_name = "LABEL", allow_hyphen_values = true, conflicts_with_all = ["stop", "min_new_tokens", "max_new_tokens", "schema"])]
    pub choice: Vec<String>,
    #[command(flatten)]
    pub format: ReplyFormatArgs,
    /// End a reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub stop: Vec<String>,
    /// The most tokens in a reply [default: 256]
    #[arg(long, value_name = "N")]
    pub max_new_tokens: Option<usize>,
    /// Forbid end tokens until a reply has this many
    #[arg(long, value_name = "N")]
    pub min_new_tokens: Option<usize>,
    #[command(flatten)]
    pub kv_cache: KvCacheArgs,
    /// Print one JSON line for each reply
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub steering: SteeringArgs,
    /// Sample only from the likeliest tokens that reach this probability
    #[arg(long, value_name = "P")]
    pub top_p: Option<f32>,
    /// The seed of the sampling
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    #[command(flatten)]
    pub parallelism: ParallelismArgs,
}

impl GenerateArgs {
    fn to_sweep(&self) -> Result<GenerationSweep> {
        let schema = self.format.read_schema()?;
        let prompting = if self.raw {
            Prompting::Raw
        } else if self.prompting.as_trained {
            Prompting::AsTrained
        } else {
            Prompting::TemplateOnly
        };
        let format_overrides = FormatOverrides {
            system: self.system.clone().map(Some),
            prompt: None,
            prefill: self.prefill.clone(),
            labels: non_empty(&self.choice),
            stop: non_empty(&self.stop),
            max_new_tokens: self.max_new_tokens.map(Some),
            min_new_tokens: self.min_new_tokens.map(Some),
            has_schema: schema.is_some(),
        };
        let decodings = self.steering.sweep();
        Ok(GenerationSweep {
            prompting,
            format_overrides,
            decodings,
            top_p: self.top_p,
            seed: self.seed,
            schema,
            template_variables: self.format.template_variables(),
        })
    }
}

pub fn run(arguments: &GenerateArgs, terminal: &Terminal) -> Result<String> {
    let adapter = arguments.model.load_adapter()?;
    let adapter_set = arguments.dispatch.load(terminal)?;
    let first_expert = adapter_set.as_ref().and_then(|set| set.router.adapters().first().copied());
    let source = &model_source(arguments.model.model.as_deref(), adapter.as_ref().or(first_expert))?;
    let adapters = match &adapter_set {
        Some(adapter_set) => AdapterChoice::Dispatched(adapter_set),
        None => AdapterChoice::Fixed(adapter.as_ref()),
    };
    let sweep = arguments.to_sweep()?;
    sweep.check()?;

    // The inputs are read before the weights, so that an error in them shows at once.
    let mut opened_files = None;
    let mut rows = Vec::new();
    let mut inputs = Vec::new();
    if let Some(path) = &arguments.input {
        let mut templates = trained_templates(adapters);
        if templates.is_empty() {
            // An adapter may have been merged into the model.
            let files = opened_files.insert(ModelFiles::open(source, None, terminal)?);
            templates.extend(files.prompt_format.row_template());
        }
        let mut columns = vec!["prompt", "messages"];
        columns.extend(templates.iter().flat_map(RowTemplate::columns));
        rows = read_rows(path, &columns, terminal)?;
        let mut bad_rows = BadRows::default();
        for row in &rows {
            inputs.extend(bad_rows.keep_ok(read_input(row, &templates, sweep.prompting)));
        }
        bad_rows.refuse(None)?;
        warn_if_already_answered(&inputs, &rows, terminal);
    } else if let Some(text) = &arguments.prompt {
        inputs.push(PromptInput::Raw(text.clone()));
    }

    let experts = adapter_set.iter().flat_map(|set| set.router.adapters());
    let precision = precision_for(arguments.model.precision, adapter.iter().chain(experts));
    let mut model = Model::load_reusing(source, opened_files, precision, terminal)?;
    if let Some(gigabytes) = arguments.kv_cache.kv_cache_gb {
        model = model.with_kv_cache_gb(gigabytes)?;
    }
    let location_of = |index: usize| rows.get(index).map_or("PROMPT".into(), |row| row.location.to_string());
    let replies = sweep.run(&model, adapters, &inputs, &location_of, terminal)?;
    let num_cut = replies.iter().filter(|tagged| tagged.reply.finish_reason == FinishReason::Length).count();
    if sweep.schema.is_some() && num_cut > 0 {
        terminal.warning(&format!("{num_cut} replies reached --max-new-tokens, so their JSON is unfinished"));
    }
    Ok(if arguments.json { json_lines(&replies) } else { replies.iter().map(format_reply).collect() })
}

fn format_reply(tagged: &SweepReply) -> String {
    let mut line = String::new();
    if let Some(name) = tagged.adapter_name {
        line += &format!("[{name}] ");
    }
    if let Some(beta) = tagged.beta {
        line += &format!("[beta {beta}] ");
    }
    format!("{line}{}\n", tagged.reply.text)
}

/// Returns how the inputs of the adapters were made of their training rows.
fn trained_templates(choice: AdapterChoice<'_>) -> Vec<RowTemplate> {
    let adapters: Vec<&Adapter> = match choice {
        AdapterChoice::Fixed(Some(adapter)) => vec![adapter],
        AdapterChoice::Fixed(None) => Vec::new(),
        AdapterChoice::Dispatched(set) => set.router.targets.iter().map(|target| &target.adapter).collect(),
    };
    adapters.into_iter().filter_map(|adapter| adapter.manifest.prompt_format.row_template()).collect()
}

/// Warns of the first conversation whose last turn is the assistant's.
fn warn_if_already_answered(inputs: &[PromptInput], rows: &[Row], terminal: &Terminal) {
    for (input, row) in inputs.iter().zip(rows) {
        let last_turn = input.conversation().and_then(|conversation| conversation.messages.last());
        if last_turn.is_some_and(|turn| turn.role == "assistant") {
            let location = &row.location;
            terminal.warning(&format!(
                "{location}: the conversation ends with a reply, so the model adds another after it"
            ));
            return;
        }
    }
}
