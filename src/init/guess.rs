//! Works out a table's task and columns, or the question that the user must answer first.

use super::inputs::{is_numbered_option, is_usual_input, reason_for_leaving_out, text_columns, without_leaks};
use super::known_layouts;
use super::options::{InitOptions, Outcome};
use super::profile::{Column, Content, Profile};
use super::setup::{ColumnUse, Setup};
use super::target::{Goal, GoalChooser, REPLY_NAMES, kind_for};
use crate::config::TaskKind;
use crate::data::Table;
use crate::task::{PASSAGE_COLUMNS, mark_columns};
use crate::util::error::{Error, Result};

/// Returns the task that a table is for.
pub fn guess(table: &Table, profile: &Profile, options: &InitOptions) -> Result<Outcome<Setup>> {
    let mut given_inputs = Vec::new();
    for name in &options.inputs {
        given_inputs.push(profile.given(name, "--input")?);
    }
    for (name, flag) in
        [(&options.target, "--target"), (&options.reward, "--reward"), (&options.train_flag, "--train-flag")]
    {
        if let Some(name) = name.as_deref().filter(|name| !name.is_empty()) {
            let column = profile.given(name, flag)?;
            if given_inputs.iter().any(|input| input.index == column.index) {
                return Err(Error::input(flag, format!("`{name}` is an input too"), "name another column"));
            }
        }
    }
    if let Some(outcome) = known_layouts::recognize(profile, options) {
        return Ok(outcome);
    }
    if options.kind == Some(TaskKind::Preference) {
        let help = "call the columns of the two replies `chosen` and `rejected`";
        return Err(Error::input("--kind", "the rows hold no pairs of replies", help));
    }

    // Beside a reply, a `label` of true and false marks the good ones.
    let has_reply = profile.first_named(REPLY_NAMES).is_some();
    let marks = marking_columns(table, if has_reply { TaskKind::Chat } else { TaskKind::Choice }, options, &[]);
    let mut taken = given_inputs.clone();
    // If a column of yes and no is all that there is to learn, it is no mark, whatever its name.
    if has_reply || profile.with_content(Content::Label).len() > marks.len() {
        taken.extend(marks.iter().filter_map(|name| profile.get(name)));
    }
    let goal = match (GoalChooser { profile, options, taken }).choose() {
        Outcome::Clear(goal) => goal,
        Outcome::Ambiguous(question) => return Ok(Outcome::Ambiguous(question)),
    };

    let target = match goal {
        Goal::Answer { target, .. } => Some(target),
        Goal::Rated { output, .. } => output,
        Goal::PlainText => None,
    };
    let inputs = if given_inputs.is_empty() { choose_inputs(profile, &goal, target) } else { given_inputs };
    let has_rated_output = matches!(goal, Goal::Rated { output: Some(_), .. });
    let has_only_labels = target.is_none()
        && options.inputs.is_empty()
        && inputs.iter().all(|input| input.content == Content::Label && !input.is_named(&["text"]));
    if (inputs.is_empty() && !has_rated_output) || has_only_labels {
        let problem = "no column holds a text for the model to read";
        return Err(Error::input(&table.rows[0].location, problem, "name one with --input"));
    }
    let names: Vec<String> = inputs.iter().map(|column| column.name.clone()).collect();
    if let Some(name) =
        names.iter().find(|name| names.len() > 1 && (name.is_empty() || name.contains(['{', '}', '\n'])))
    {
        let problem = format!("a prompt cannot name the column {name:?}");
        return Err(Error::input(&table.rows[0].location, problem, "give it a name of one line without braces"));
    }
    let target_name = target.map(|column| column.name.clone());
    Ok(match goal {
        Goal::Answer { target, reason } => {
            if options.inputs.is_empty()
                && let Some(question) = ask_about_later_texts(&inputs, target, options)
            {
                return Ok(question);
            }
            let has_kto_label =
                marks.iter().any(|name| name.eq_ignore_ascii_case("label")) && !target.is_named(&["label"]);
            let kind =
                options.kind.unwrap_or_else(|| if has_kto_label { TaskKind::Chat } else { kind_for(&inputs, target) });
            Outcome::Clear(Setup { target_reason: reason, ..Setup::new(kind, names, target_name) })
        }
        Goal::PlainText if options.teacher.is_some() => {
            Outcome::Clear(Setup::new(options.kind.unwrap_or(TaskKind::Text), names, None))
        }
        _ if names.len() > 1 => ask_for_one_input(&inputs, options),
        Goal::Rated { rating, .. } => {
            let kind = options.kind.filter(|kind| !kind.has_inputs()).unwrap_or(TaskKind::Text);
            Outcome::Clear(Setup { reward: Some(rating.name.clone()), ..Setup::new(kind, names, target_name) })
        }
        Goal::PlainText if options.kind.is_some_and(|kind| kind != TaskKind::Text) => {
            return Err(Error::input("--kind", "no column holds the answers", "name one with --target"));
        }
        Goal::PlainText => Outcome::Clear(Setup::new(TaskKind::Text, names, None)),
    })
}

fn choose_inputs<'a>(profile: &'a Profile, goal: &Goal, target: Option<&Column>) -> Vec<&'a Column> {
    let mut texts = text_columns(profile, target);
    let Goal::Answer { target, .. } = *goal else {
        // A plain or rated text is one column, and the one named `text` is that.
        if target.is_none() && texts.iter().any(|text| text.is_named(&["text"])) {
            texts.retain(|text| text.is_named(&["text"]));
        }
        if let Some(output) = target {
            texts = without_leaks(&texts, output);
            texts.retain(|text| !output.is_named(&["dialogue"]) || text.content == Content::Text);
        }
        return texts;
    };
    let mut inputs = without_leaks(&texts, target);
    for column in profile.columns.iter().filter(|column| column.index != target.index) {
        // A label such as `B` names the column with the right option.
        let is_named_by_label = !target.is_numeric() && target.filled().any(|label| label == column.name);
        let is_option = target.holds_labels() && (is_named_by_label || is_numbered_option(column));
        let is_short_subject =
            column.content == Content::Phrase && column.is_dense() && is_usual_input(column) && target.holds_labels();
        // A list before a structured target says what is asked for.
        let is_request =
            target.content == Content::Object && column.content == Content::List && column.index < target.index;
        if (is_option || is_short_subject || is_request) && inputs.iter().all(|input| input.index != column.index) {
            inputs.push(column);
        }
    }
    // A passage is read before the question about it.
    inputs.sort_by_key(|column| (!column.is_named(PASSAGE_COLUMNS), column.index));
    inputs
}

/// Asks about the texts that stand after the target while others stand before it. They may have been written later,
/// as the notes on a closed ticket are, and would then be missing when the model is used.
fn ask_about_later_texts(inputs: &[&Column], target: &Column, options: &InitOptions) -> Option<Outcome<Setup>> {
    let is_later =
        |column: &&Column| column.index > target.index && !is_usual_input(column) && column.content == Content::Text;
    let (later, earlier): (Vec<&Column>, Vec<&Column>) = inputs.iter().copied().partition(is_later);
    if later.is_empty() || earlier.iter().all(|column| column.index > target.index) {
        return None;
    }
    let reading = |columns: &[&Column]| {
        let names: Vec<String> = columns.iter().map(|column| column.name.clone()).collect();
        options.reading(format!("read `{}`", names.join("` and `")), |options| {
            options.inputs = names;
            options.target = Some(target.name.clone());
        })
    };
    let problem = format!("`{}` may be known only after `{}` is", later[0].name, target.name);
    Some(Outcome::ask(problem, vec![reading(&earlier), reading(inputs)]))
}

fn ask_for_one_input(texts: &[&Column], options: &InitOptions) -> Outcome<Setup> {
    let reading = |column: &&Column| {
        options.reading(format!("take `{}`", column.name), |options| options.inputs = vec![column.name.clone()])
    };
    Outcome::ask(
        "plain and rated texts come from one column, and several hold text",
        texts.iter().map(reading).collect(),
    )
}

/// Returns the columns that mark rows as not to be trained, as training finds them.
fn marking_columns(table: &Table, kind: TaskKind, options: &InitOptions, used: &[&str]) -> Vec<String> {
    match options.train_flag.as_deref() {
        Some("") => Vec::new(),
        Some(name) => vec![name.to_owned()],
        None => mark_columns(table, kind, used).into_iter().map(|mark| mark.name).collect(),
    }
}

/// Returns what becomes of each column: first those that are read, and then the others.
pub fn column_uses(
    table: &Table,
    profile: &Profile,
    setup: &Setup,
    options: &InitOptions,
    num_labels: usize,
) -> Vec<ColumnUse> {
    let mut uses = Vec::new();
    let mut add = |column: &str, role, reason: String| uses.push(ColumnUse { column: column.to_owned(), role, reason });
    for input in &setup.inputs {
        add(input, "input", String::new());
    }
    if let Some(target) = &setup.target {
        let count = setup.kind.has_labels().then(|| format!("{num_labels} labels"));
        add(target, "target", count.into_iter().chain(setup.target_reason.clone()).collect::<Vec<_>>().join("; "));
    }
    if let Some(reward) = &setup.reward {
        add(reward, "reward", String::new());
    }

    let used: Vec<&str> = setup.columns().collect();
    let marks = if setup.reward.is_some() { Vec::new() } else { marking_columns(table, setup.kind, options, &used) };
    let is_among = |column: &Column, names: &[&str]| {
        names.iter().any(|name| profile.get(name).is_some_and(|c| c.index == column.index))
    };
    let target = setup.target.as_deref().and_then(|name| profile.get(name));
    let mut left_out = Vec::new();
    for column in profile.columns.iter().filter(|column| !is_among(column, &used)) {
        if is_among(column, &marks.iter().map(String::as_str).collect::<Vec<_>>()) {
            add(&column.name, "also read", "it marks the rows that are not trained".to_owned());
        } else if let Some(purpose) = known_layouts::further_use(column, setup, setup.target.is_none()) {
            add(&column.name, "also read", purpose.to_owned());
        } else {
            left_out.push(column);
        }
    }
    for column in left_out {
        add(&column.name, "left out", reason_for_leaving_out(column, target));
    }
    uses
}
