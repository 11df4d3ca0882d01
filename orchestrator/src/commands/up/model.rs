//! Chooses the default model from the API keys in the environment.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use berth_provider::Providers;
use berth_shared::config::ConfigFile;

const NO_MODEL: &str = "there is no model to use. Do one of these, then run this again:
  export ANTHROPIC_API_KEY=...
  export OPENAI_API_KEY=...
  export OPENAI_BASE_URL=http://localhost:11434/v1 BERTH_MODEL=openai-chat/MODEL   (Ollama, vLLM)";

pub fn choose(named: Option<&str>, file: &ConfigFile) -> Result<String> {
    let named = named.map(str::trim).filter(|name| !name.is_empty());
    let model = named.or_else(|| default(|name| std::env::var(name).ok())).context(NO_MODEL)?;
    // These make no call, so their timeout does not matter.
    let providers = Providers::new(file.table("providers")?, Duration::ZERO)?;
    if let Some(variable) = providers.missing_key(model) {
        bail!("the model {model} needs a key; export {variable}, or choose another with --model");
    }
    Ok(model.into())
}

fn default(variables: impl Fn(&str) -> Option<String>) -> Option<&'static str> {
    let variable = |name| variables(name).filter(|value| !value.trim().is_empty());
    let is_other_server = |url: String| !url.trim().starts_with("https://api.openai.com/");
    if variable("ANTHROPIC_API_KEY").or(variable("ANTHROPIC_AUTH_TOKEN")).is_some() {
        Some("anthropic/claude-sonnet-5-6")
    } else if variable("OPENAI_BASE_URL").is_some_and(is_other_server) {
        Some("openai-chat/gpt-6.2-sol")
    } else {
        variable("OPENAI_API_KEY").map(|_| "openai/gpt-6.2-sol")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_provider_that_is_set_up_is_chosen() {
        for (set, provider) in [
            ("ANTHROPIC_API_KEY=k OPENAI_API_KEY=k", Some("anthropic")),
            ("ANTHROPIC_AUTH_TOKEN=k", Some("anthropic")),
            ("ANTHROPIC_API_KEY= OPENAI_API_KEY=k", Some("openai")),
            ("OPENAI_API_KEY=k OPENAI_BASE_URL=https://api.openai.com/v1", Some("openai")),
            ("OPENAI_API_KEY=k OPENAI_BASE_URL=http://a.test/v1", Some("openai-chat")),
            ("OPENAI_BASE_URL=https://api.openai.com/v1", None),
            ("", None),
        ] {
            let variables = |name: &str| {
                let value = |pair: &'static str| pair.strip_prefix(name)?.strip_prefix('=');
                set.split(' ').find_map(value).map(String::from)
            };
            let chosen = default(variables).and_then(|model| model.split('/').next());
            assert_eq!(chosen, provider, "{set}");
        }
    }
}
