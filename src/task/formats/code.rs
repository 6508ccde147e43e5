//! Reads programming problems and their tests, in the layouts of HumanEval and MBPP.

use serde_json::Value;

use super::common::scalar_text;
use crate::data::Row;
use crate::util::error::{Error, Result};

/// The code around a reply that makes a program which fails unless the reply is right.
pub struct TestHarness {
    /// A function's signature and docstring, or nothing. A reply may be that function's body, or may define it anew.
    pub stub: String,
    /// The code that runs after the reply.
    pub tests: String,
}

impl TestHarness {
    /// Reads HumanEval's `test` and `entry_point`, or MBPP's `test_list`. In HumanEval, `input` is the stub.
    pub fn from_row(row: &Row, input: &str) -> Result<Self> {
        let is_human_eval = row.get("entry_point").is_some() && row.get("test_list").is_none();
        if is_human_eval {
            let tests = format!("{}\ncheck({})", row.non_blank_text("test")?, row.non_blank_text("entry_point")?);
            return Ok(Self { stub: format!("{}\n", input.trim_end()), tests });
        }
        let assertions = snippets(row, "test_list");
        if assertions.iter().all(String::is_empty) {
            let help = "give it a list of assertions in `test_list`, or `test` and `entry_point` as HumanEval does";
            return Err(Error::input(&row.location, "the row has no tests", help));
        }
        let tests = [snippets(row, "test_imports"), snippets(row, "test_setup_code"), assertions].concat().join("\n");
        Ok(Self { stub: String::new(), tests })
    }
}

pub(super) struct CodeProblem {
    /// The problem as the model sees it.
    pub prompt: String,
    /// The whole reference solution, which is empty if the row has none.
    pub solution: String,
}

/// Completes a row's `input` and `target` to a problem, and checks that the row has tests.
pub(super) fn read_problem(row: &Row, input: String, target: String) -> Result<CodeProblem> {
    let harness = TestHarness::from_row(row, &input)?;
    if let Some(first_test) = snippets(row, "test_list").first() {
        // In MBPP, only a test tells the name of the function.
        let prompt = format!("{input}\nYour code should pass this test:\n{first_test}");
        return Ok(CodeProblem { prompt, solution: target });
    }
    // In HumanEval, the target is only the body of the function.
    let solution = if target.is_empty() { target } else { harness.stub + &target };
    Ok(CodeProblem { prompt: input, solution })
}

/// Returns the code in a column that holds one text or a list of texts.
fn snippets(row: &Row, column: &str) -> Vec<String> {
    let values = match row.get(column) {
        Some(Value::Array(items)) => items.as_slice(),
        Some(value) => std::slice::from_ref(value),
        None => &[],
    };
    values.iter().filter_map(scalar_text).collect()
}
