needs: the programs Tectonic and Poppler, and images for its judge
stops_with: program tectonic
datasets:
  MMInstruction/ArxivCap:
    default:
      train: [{arxiv_id: "{n}", caption_images: [{caption: "A line of length {n}.", cil_pairs: [{image: !!binary AAAA}]}]}]
replies: ["```latex\n\\begin{tikzpicture}\\draw (0,0) -- (1,0);\\end{tikzpicture}\n```", "I do not know."]
