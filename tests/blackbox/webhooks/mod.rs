//! Tests webhooks. Every address belongs to a receiver that the test started.

mod api;
mod events;
pub mod receiver;
mod sending;

use berth_api::v1::webhook_service_client::WebhookServiceClient;
use berth_api::v1::*;
use berth_shared::client::Channel;
use berth_tests::{Service, eventually};
use tonic::Status;

use crate::sessions::Chat;

const CREATED: &str = "session.created";

/// A client of one webhook.
pub struct Subscriber {
    id: String,
    channel: Channel,
}

impl Subscriber {
    pub fn new(berth: &Service, id: &str) -> Self {
        Self { id: id.into(), channel: berth.channel() }
    }

    fn with_key(berth: &Service, id: &str, key: &str) -> Self {
        Self { id: id.into(), channel: Chat::new(berth, "").with_key(key).channel() }
    }

    fn client(&self) -> WebhookServiceClient<Channel> {
        WebhookServiceClient::new(self.channel.clone())
    }

    fn request(&self, url: &str, event_types: &[&str]) -> CreateWebhookRequest {
        CreateWebhookRequest {
            webhook_id: self.id.clone(),
            url: url.into(),
            event_types: event_types.iter().map(ToString::to_string).collect(),
            ..Default::default()
        }
    }

    /// Returns the secret.
    pub async fn create(&self, url: &str, event_types: &[&str]) -> Result<String, Status> {
        Ok(self.client().create_webhook(self.request(url, event_types)).await?.into_inner().secret)
    }

    async fn update(&self, request: UpdateWebhookRequest) -> Result<Webhook, Status> {
        let request = UpdateWebhookRequest { webhook_id: self.id.clone(), ..request };
        Ok(self.client().update_webhook(request).await?.into_inner().webhook.unwrap())
    }

    async fn resend(&self, delivery_id: &str) -> Result<(), Status> {
        let (webhook_id, delivery_id) = (self.id.clone(), delivery_id.into());
        let request = ResendWebhookDeliveryRequest { webhook_id, delivery_id };
        self.client().resend_webhook_delivery(request).await.map(drop)
    }

    /// Oldest first. It reads small pages, to cover paging.
    pub async fn deliveries(&self) -> Vec<WebhookDelivery> {
        let mut all = Vec::new();
        let mut request = ListWebhookDeliveriesRequest {
            webhook_id: self.id.clone(),
            page_size: 20,
            ..Default::default()
        };
        loop {
            let page = self.client().list_webhook_deliveries(request.clone()).await;
            let page = page.unwrap().into_inner();
            all.extend(page.deliveries);
            if page.next_page_token.is_empty() {
                all.reverse();
                return all;
            }
            request.page_token = page.next_page_token;
        }
    }

    /// Waits until every delivery meets the condition.
    async fn until(
        &self,
        what: &str,
        is_met: fn(&WebhookDelivery) -> bool,
    ) -> Vec<WebhookDelivery> {
        eventually(what, async || {
            Some(self.deliveries().await).filter(|all| all.iter().all(is_met))
        })
        .await
    }

    pub async fn delivered(&self) -> Vec<WebhookDelivery> {
        self.until("every delivery", |it| it.state() == WebhookDeliveryState::Delivered).await
    }

    /// Waits for the first delivery's error.
    async fn error(&self) -> String {
        self.until("an error", |it| !it.last_error.is_empty()).await.remove(0).last_error
    }
}
