//! What a caller sets in place of the prompt format that an adapter was trained with.

use crate::adapter::PromptFormat;

/// Replacements for fields of a [`PromptFormat`]. A field that is `None` keeps the trained value.
///
/// The fields that a prompt format may lack are doubly optional: `Some(None)` removes the trained value.
#[derive(Debug, Clone, Default)]
pub(crate) struct FormatOverrides {
    pub system: Option<Option<String>>,
    pub prompt: Option<Option<String>>,
    pub prefill: Option<String>,
    pub labels: Option<Vec<String>>,
    pub stop: Option<Vec<String>>,
    pub max_new_tokens: Option<Option<usize>>,
    pub min_new_tokens: Option<Option<usize>>,
    /// Whether the caller has a schema for the replies. Nothing then holds of how the trained ones were to look.
    pub has_schema: bool,
}

impl FormatOverrides {
    /// Returns `trained` with these overrides in place.
    pub fn apply(&self, trained: &PromptFormat) -> PromptFormat {
        let overrides = self.clone();
        let mut trained = trained.clone();
        if overrides.has_schema {
            let PromptFormat { system, prompt, input_column, input_template, verbatim, raw, .. } = trained;
            trained =
                PromptFormat { system, prompt, input_column, input_template, verbatim, raw, ..Default::default() };
        }
        // The caller's labels take the place of any schema too.
        if overrides.labels.as_ref().is_some_and(|labels| !labels.is_empty()) {
            trained.schema = None;
            trained.multi_labels.clear();
        }
        PromptFormat {
            system: overrides.system.unwrap_or(trained.system),
            prompt: overrides.prompt.unwrap_or(trained.prompt),
            prefill: overrides.prefill.unwrap_or(trained.prefill),
            labels: overrides.labels.unwrap_or(trained.labels),
            stop: overrides.stop.unwrap_or(trained.stop),
            max_new_tokens: overrides.max_new_tokens.unwrap_or(trained.max_new_tokens),
            min_new_tokens: overrides.min_new_tokens.unwrap_or(trained.min_new_tokens),
            ..trained
        }
    }

    /// Returns whether the token limits and stop strings bind a reply that is one of the labels.
    ///
    /// A label is normally written whole. But a caller who sets a limit and names no labels may not know that the
    /// adapter has any, so the limit must hold all the same.
    pub fn limits_bind_labels(&self) -> bool {
        let sets_minimum = self.min_new_tokens.flatten().is_some_and(|count| count > 0);
        let sets_limit = self.max_new_tokens.is_some() || sets_minimum || self.stop.is_some();
        sets_limit && self.labels.is_none()
    }
}

/// Returns a list as an override. An empty list overrides nothing.
pub(crate) fn non_empty(list: &[String]) -> Option<Vec<String>> {
    if list.is_empty() { None } else { Some(list.to_vec()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_override_replaces_or_removes_only_its_own_field() {
        let trained = PromptFormat {
            system: Some("Be brief.".into()),
            prefill: "Label:".into(),
            max_new_tokens: Some(8),
            ..PromptFormat::default()
        };
        let overrides = FormatOverrides { system: Some(None), max_new_tokens: Some(Some(3)), ..Default::default() };
        assert_eq!(overrides.apply(&trained), PromptFormat { system: None, max_new_tokens: Some(3), ..trained });
    }

    #[test]
    fn limits_bind_the_adapters_labels_but_not_the_callers() {
        let limited = FormatOverrides { max_new_tokens: Some(Some(1)), ..Default::default() };
        assert!(limited.limits_bind_labels());
        assert!(!FormatOverrides { labels: Some(vec!["yes".into()]), ..limited }.limits_bind_labels());
        assert!(!FormatOverrides { min_new_tokens: Some(Some(0)), ..Default::default() }.limits_bind_labels());
        assert!(!FormatOverrides::default().limits_bind_labels());
    }
}
