"""Write the pages and the text in which people read a plan, a run or an audit."""
