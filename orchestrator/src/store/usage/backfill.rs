//! Counts the calls that sessions made before the database had a usage table.

use berth_api::v1::event::Kind;
use berth_machine::{Meter, Spend};

use super::{ModelUsage, add};
use crate::ids::{SessionId, Tenant};
use crate::store::{Error, Result, sessions};

impl ModelUsage {
    /// Whether any of the tenant's sessions are still to be counted.
    pub async fn is_incomplete(&self, tenant: &Tenant) -> Result<bool> {
        let any = sqlx::query("SELECT 1 FROM uncounted_sessions WHERE tenant = $1 LIMIT 1");
        Ok(any.bind(&**tenant).fetch_optional(self.db.reader()).await?.is_some())
    }

    /// Counts every such session that can be read. Several replicas may do so at once.
    pub(in crate::store) async fn backfill(&self) -> Result<()> {
        let mut last = String::new();
        loop {
            let next = "SELECT session_id, head FROM uncounted_sessions WHERE session_id > $1 ORDER BY session_id LIMIT 1";
            let next = sqlx::query_as(next).bind(&last).fetch_optional(self.db.reader()).await?;
            let Some((id, head)): Option<(String, i64)> = next else { return Ok(()) };
            match self.count(id.clone().into(), head).await {
                Ok(()) | Err(Error::NoSession | Error::TooNew) => {}
                Err(error @ Error::Corrupt(_)) => {
                    tracing::warn!(session = id, %error, "cannot count a session's usage");
                }
                Err(error) => return Err(error),
            }
            last = id;
        }
    }

    async fn count(&self, id: SessionId, head: i64) -> Result<()> {
        let agent_id = self.log.created(&id).await?.agent.unwrap_or_default().agent_id;
        let mut meter = Meter::default();
        let mut spends = Vec::new();
        let replay = self.log.replay(&id, 0, |event| match event.kind {
            _ if event.sequence > head => {}
            // The earlier events are copies, which their source has paid for.
            Some(Kind::SessionForked(_)) => spends.clear(),
            _ => spends.extend(meter.read(event).map(mark_unpriced)),
        });
        replay.await?;
        let write = self.db.write(move |tx| {
            Box::pin(async move {
                sessions::lock(tx, &id).await?;
                let claim = sqlx::query("DELETE FROM uncounted_sessions WHERE session_id = $1");
                if claim.bind(&*id).execute(&mut *tx).await?.rows_affected() > 0 {
                    for spend in &spends {
                        add(tx, &id, &agent_id, spend).await?;
                    }
                }
                Ok(())
            })
        });
        write.await
    }
}

/// These events do not say whether a cost of zero was known.
fn mark_unpriced(mut spend: Spend) -> Spend {
    if spend.usage.cost == 0.0 {
        let usage = &mut spend.usage;
        usage.unpriced_tokens = usage.prompt_tokens().saturating_add(usage.output_tokens);
    }
    spend
}
