//! A client that reads and creates objects on one connection, retries nothing, and counts.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use apilane_kit::client::{Client, Response};
use apilane_kit::wait;
use serde_json::json;
use tokio::task::JoinHandle;
use tokio::time::sleep;

/// A task that sends one request after another.
pub struct Load {
    outcome: Arc<Mutex<Outcome>>,
    task: JoinHandle<()>,
}

/// What has become of the requests so far.
#[derive(Default)]
pub struct Outcome {
    pub created: usize,
    pub failures: Vec<String>,
    is_stopped: bool,
}

impl Load {
    pub fn start(client: &Client, collection: &str) -> Self {
        Self::with_pause(client, collection, Duration::from_millis(100))
    }

    pub fn with_pause(client: &Client, collection: &str, pause: Duration) -> Self {
        let (client, collection) = (client.clone(), collection.to_owned());
        let outcome = Arc::<Mutex<Outcome>>::default();
        let shared = outcome.clone();
        let task = tokio::spawn(async move {
            let object = json!({"metadata": {"generateName": "load-"}});
            while !shared.lock().unwrap().is_stopped {
                let read = client.get(&format!("{collection}?limit=1")).await;
                let write = client.post(&collection, &object).await;
                let answers = [read, write].map(|answer| answer.and_then(Response::success));
                {
                    let mut outcome = shared.lock().unwrap();
                    outcome.created += usize::from(answers[1].is_ok());
                    let errors = answers.into_iter().filter_map(Result::err);
                    outcome.failures.extend(errors.map(|error| format!("{error:?}")));
                }
                sleep(pause).await;
            }
        });
        Self { outcome, task }
    }

    /// Waits until a few more objects have been created.
    pub async fn progress(&self) {
        let created = || self.outcome.lock().unwrap().created;
        let wanted = created() + 3;
        wait::until("the load flows", async || created() >= wanted).await;
    }

    pub async fn stop(self) -> Outcome {
        self.outcome.lock().unwrap().is_stopped = true;
        self.task.await.unwrap();
        std::mem::take(&mut self.outcome.lock().unwrap())
    }
}
