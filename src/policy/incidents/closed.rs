//! The incidents that are over, and which of them are kept.

use crate::status::incident::Incident;

/// The closed incidents, oldest first, as JSON. As values they would be thousands of small
/// allocations made under load, each of which keeps a page from going back to the system.
#[derive(Default)]
pub struct Closed(Option<Box<[u8]>>);

impl Closed {
    pub fn all(&self) -> Vec<Incident> {
        let parse = |json| serde_json::from_slice(json).expect("`keep` wrote it");
        self.0.as_deref().map(parse).unwrap_or_default()
    }

    /// A backend that flaps harmlessly must not push out the night on which clients failed.
    pub fn keep(&mut self, incidents: &[Incident]) {
        if incidents.is_empty() {
            return;
        }
        let mut all = self.all();
        for incident in incidents {
            all.push(incident.clone());
            if all.len() > MAX_KEPT {
                let mut older = all.iter().take(MAX_KEPT / 2);
                let harmless = older.position(|incident| !incident.counts.were_noticed());
                all.remove(harmless.unwrap_or(0));
            }
        }
        self.0 = Some(serde_json::to_vec(&all).expect("an incident is plain data").into());
    }
}

pub const MAX_KEPT: usize = 256;
