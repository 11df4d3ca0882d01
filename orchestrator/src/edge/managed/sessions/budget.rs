//! A session's budget, and amounts of money, which this API writes as cents in a string.

use berth_api::v1::SessionBudget;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::edge::managed::{ApiError, Result};

const MAX_CENTS: u64 = 100_000_000_000_000;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Budget {
    Limit { max_list_cost: Money },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Money {
    amount: String,
    currency: String,
}

impl Budget {
    pub fn parse(self) -> Result<SessionBudget> {
        let Self::Limit { max_list_cost: Money { amount, currency } } = self;
        if currency != "USD" {
            let problem = format!("is {currency:?}; use USD");
            return Err(ApiError::invalid("budget.max_list_cost.currency", problem));
        }
        match amount.parse::<u64>() {
            Ok(cents @ 1..=MAX_CENTS) if cents.to_string() == amount => {
                Ok(SessionBudget { max_cost: cents as f64 / 100.0 })
            }
            _ => Err(ApiError::invalid(
                "budget.max_list_cost.amount",
                format!("is {amount:?}; give whole cents, from 1 to {MAX_CENTS}, such as \"2500\""),
            )),
        }
    }

    /// Null for none.
    pub fn render(budget: Option<SessionBudget>) -> Value {
        json!(budget.map(|it| json!({ "type": "limit", "max_list_cost": money(it.max_cost) })))
    }
}

pub fn money(dollars: f64) -> Value {
    json!({ "amount": format!("{:.0}", (dollars * 100.0).round()), "currency": "USD" })
}
