"""What the backends share that start a new interpreter as the guest of each sandbox."""
