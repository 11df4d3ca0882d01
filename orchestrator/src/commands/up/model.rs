//! Chooses the default model from the providers' variables in the environment.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use berth_provider::{Providers, Setup};
use berth_shared::config::ConfigFile;

const NO_MODEL: &str = "there is no model to use. Do one of these, then run this again:
  export ANTHROPIC_API_KEY=...
  export OPENAI_API_KEY=...
  export GEMINI_API_KEY=...   (or DEEPSEEK, GROQ, MISTRAL, OPENROUTER or XAI)
  export BERTH_MODEL=ollama/MODEL
  export BERTH_MODEL=bedrock/MODEL AWS_REGION=...
  export BERTH_MODEL=azure/DEPLOYMENT AZURE_OPENAI_ENDPOINT=...
  export OPENAI_BASE_URL=http://localhost:8000/v1 BERTH_MODEL=openai-chat/MODEL   (vLLM, llama.cpp)";

/// A variable that shows a wish to use a provider, and that provider's model, in order of choice.
/// `AWS_REGION` shows no such wish, and only their owner knows what Azure OpenAI and Ollama serve.
const DEFAULTS: [(&str, &str); 11] = [
    ("OPENAI_API_KEY", "openai/gpt-6.2-sol"),
    ("AWS_BEARER_TOKEN_BEDROCK", "bedrock/anthropic.claude-sonnet-5-5"),
    ("CLOUD_ML_REGION", "vertex/claude-sonnet-5-5"),
    ("ANTHROPIC_FOUNDRY_RESOURCE", "foundry/claude-sonnet-5-5"),
    ("ANTHROPIC_FOUNDRY_BASE_URL", "foundry/claude-sonnet-5-5"),
    ("GEMINI_API_KEY", "gemini/gemini-3.8-flash"),
    ("OPENROUTER_API_KEY", "openrouter/openai/gpt-6.2-sol"),
    ("XAI_API_KEY", "xai/grok-4.7"),
    ("DEEPSEEK_API_KEY", "deepseek/deepseek-v4-pro"),
    ("MISTRAL_API_KEY", "mistral/mistral-large-latest"),
    ("GROQ_API_KEY", "groq/openai/gpt-oss-120b"),
];

pub fn choose(named: Option<&str>, file: &ConfigFile) -> Result<String> {
    let named = named.map(str::trim).filter(|name| !name.is_empty());
    let model = named.or_else(|| default(|name| std::env::var(name).ok())).context(NO_MODEL)?;
    // These make no call, so their timeout does not matter.
    let providers = Providers::new(file.table("providers")?, Duration::ZERO)?;
    match providers.list().get(model.split_once('/').unwrap_or_default().0) {
        Some(Setup::Needs(variable)) => {
            bail!(
                "the model {model} is not set up; export {variable}, or choose another with --model"
            )
        }
        Some(Setup::Invalid(problem)) => bail!("the model {model} cannot be used: {problem}"),
        _ => Ok(model.into()),
    }
}

fn default(variables: impl Fn(&str) -> Option<String>) -> Option<&'static str> {
    let variable = |name| variables(name).filter(|value| !value.trim().is_empty());
    let is_other_server = |url: String| !url.trim().starts_with("https://api.openai.com/");
    if variable("ANTHROPIC_API_KEY").or(variable("ANTHROPIC_AUTH_TOKEN")).is_some() {
        Some("anthropic/claude-sonnet-5-6")
    } else if variable("OPENAI_BASE_URL").is_some_and(is_other_server) {
        Some("openai-chat/gpt-6.2-sol")
    } else {
        DEFAULTS.iter().find(|(name, _)| variable(name).is_some()).map(|(_, model)| *model)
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
            ("GROQ_API_KEY=k OPENAI_API_KEY=k", Some("openai")),
            ("GROQ_API_KEY=k AWS_REGION=r", Some("groq")),
            ("AWS_BEARER_TOKEN_BEDROCK=k GEMINI_API_KEY=k", Some("bedrock")),
            ("AWS_REGION=r OLLAMA_HOST=h AZURE_OPENAI_API_KEY=k", None),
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
