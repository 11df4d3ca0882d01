//! An agent's `model`.

use berth_api::v1::Agent;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::edge::managed::extract::Call;
use crate::edge::managed::fields::TextOr;
use crate::edge::managed::{ApiError, Result, values};
use crate::service::agents;

/// The id of the server's own model, which an agent has if it names none.
const DEFAULT: &str = "default";
const EFFORTS: [&str; 5] = ["low", "medium", "high", "xhigh", "max"];

pub type Params = TextOr<Config>;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    id: String,
    effort: Option<TextOr<Effort>>,
    inference_geo: Option<String>,
    speed: Option<Speed>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Effort {
    r#type: String,
}

#[derive(Clone, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Speed {
    Standard,
    Fast,
}

pub fn apply(call: &Call, agent: &mut Agent, params: &Params) -> Result<()> {
    let (id, effort) = match params {
        TextOr::Text(id) => (id, None),
        TextOr::Object(config) => (&config.id, effort(config)?),
    };
    if id.is_empty() {
        return Err(ApiError::invalid("model", "is empty; name a model"));
    }
    let model = agent.model.get_or_insert_default();
    if let Some(effort) = effort {
        model.reasoning_effort = effort.into();
    }
    let name = if id == DEFAULT { "" } else { id };
    let former = std::mem::replace(&mut model.name, name.into());
    agent.model_alias.clear();
    agents::qualify_model(&call.service, agent);
    // These describe the former model.
    if let Some(model) = agent.model.as_mut().filter(|model| model.name != former) {
        model.context_window = None;
        model.accepts_images = None;
        model.prices = None;
    }
    Ok(())
}

/// Checks the settings, of which Berth has only the effort.
fn effort(config: &Config) -> Result<Option<&str>> {
    if config.inference_geo.is_some() {
        return Err(ApiError::unsupported("model.inference_geo"));
    }
    if config.speed == Some(Speed::Fast) {
        return Err(ApiError::unsupported("model.speed of fast"));
    }
    let Some(TextOr::Text(effort) | TextOr::Object(Effort { r#type: effort })) = &config.effort
    else {
        return Ok(None);
    };
    if !EFFORTS.contains(&effort.as_str()) {
        let problem = format!("is {effort:?}; use one of {}", EFFORTS.join(", "));
        return Err(ApiError::invalid("model.effort", problem));
    }
    Ok(Some(effort))
}

pub fn render(agent: &Agent) -> Value {
    let model = agent.model.clone().unwrap_or_default();
    // A sub-agent may run another model than the one that its alias names.
    let id = match model.name.split_once('/') {
        Some((_, bare)) if bare == agent.model_alias => bare,
        _ => values::non_empty(&model.name).unwrap_or(DEFAULT),
    };
    let effort = EFFORTS.iter().find(|effort| **effort == model.reasoning_effort);
    json!({ "id": id, "effort": effort.map(|it| json!({ "type": it })), "speed": "standard" })
}
