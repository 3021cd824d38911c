files:
  https://eqbench.com/results/creative-writing-v3/o3.html:
    lines:
      - >-
        <div class="prompt-container"><div class="prompt-header">Tale: Boat {n}</div>
        <div class="prompt-text-display"><strong>Prompt:</strong><br/>Tell of boat {n}.</div></div>
replies: ["The boat left at dawn.", "As an AI model, I have never seen a boat."]
