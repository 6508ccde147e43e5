//! A task: its examples, how they become prompts and training samples, and how replies are graded and evaluated.
//!
//! | To find | Look in |
//! |---|---|
//! | the [`Task`] itself, and how it is loaded from a config | `definition`, `load` |
//! | how the rows of a data file become [`Example`]s | `formats` |
//! | the train, validation and test splits, and their deduplication | `splits` |
//! | tokenised prompts, and generating replies to them | `prompt_set` |
//! | tokenised reference answers, for teacher forcing | [`targets`] |
//! | the score of one reply | `graders`, with `sandbox` for generated code |
//! | the metrics of a split, and the confidence interval of a difference | `evaluation` |
//! | the n-gram baseline, and the rows that may be mislabelled | `baseline`, `suspects` |
//! | routing an input to one of several adapters | [`dispatch`] |

mod baseline;
mod definition;
mod deployed;
pub mod dispatch;
mod evaluation;
mod example;
mod formats;
mod graders;
mod grading;
mod ilql_decoding;
mod kept_rows;
mod labelled;
mod load;
mod prompt_set;
mod prompting;
mod ratings;
mod sandbox;
mod splits;
mod suspects;
pub mod targets;
mod unusable_rows;

pub use baseline::NgramBaseline;
pub use definition::Task;
pub use evaluation::{Difference, EvalResults, Exposure, PairedValue, RunEvaluators, Score, SplitEvaluator};
pub use example::Example;
pub use formats::label_lists::{find_separator, parse_label_list, separator_in};
pub use formats::labels::label_key;
pub use formats::pairs::{CHOSEN_COLUMNS, REJECTED_COLUMNS};
pub use formats::qa::assembled_input;
pub use formats::qa::{INPUT_COLUMNS, TARGET_COLUMNS, listed_answers, target_names};
pub use formats::{CONTEXT_COLUMNS, PASSAGE_COLUMNS, PROMPT_COLUMNS, SYSTEM_COLUMNS, mark_columns};
pub use graders::Grade;
pub use graders::items::{Item, items_in};
pub use grading::{GradedReply, failure_score, scores_with_failures};
pub use ilql_decoding::DecodingOverrides;
pub use kept_rows::{KeptRow, KeptRows};
pub use labelled::{LabelPrediction, LabelledRow};
pub use load::LoadPurpose;
pub use prompt_set::{PromptSet, RolloutRequest};
pub use prompting::check_prompt_length;
pub use splits::{RepeatedRows, SeenRows, Split};
pub use suspects::{HeldOutRow, Suspect, find_suspects};
