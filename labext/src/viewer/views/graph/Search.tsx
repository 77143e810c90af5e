import { useMemo, useState } from 'preact/hooks';
import { search, searchable, type Match } from '../../model/search';
import { useLabels, useViewer } from '../context';

const MATCHES_LISTED = 8;

/** Preact's own ids restart in each viewer, and a notebook holds many. */
const randomId = () => `gw-${Math.random().toString(36).slice(2)}`;

export function Search() {
  const labels = useLabels();
  const state = useViewer();
  const [id] = useState(randomId);
  const [query, setQuery] = useState('');
  const [active, setActive] = useState(0);
  const [isOpen, setOpen] = useState(false);
  const isUsed = query !== '';
  const entries = useMemo(() => (isUsed ? searchable(state.tables) : []), [isUsed]);
  const matches = useMemo(() => search(entries, query), [entries, query]);
  const listed = matches.slice(0, MATCHES_LISTED);
  const leftOut = state.report.left_out;
  const isShown = isOpen && query.trim() !== '';

  const choose = ({ kind, id: chosen }: Match) => {
    setOpen(false);
    if (kind === 'group') state.revealGroup(chosen);
    else state.select({ kind, id: chosen });
  };
  const onKeyDown = (event: KeyboardEvent) => {
    const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.isComposing) return;
    if (by && listed.length) {
      if (isShown) setActive((active + by + listed.length) % listed.length);
      setOpen(true);
    } else if (event.key === 'Enter' && listed[active]) choose(listed[active]);
    else if (event.key === 'Escape' && query) setQuery('');
    else return;
    event.preventDefault();
  };
  return (
    <div class="gw-search">
      <input
        type="search"
        role="combobox"
        placeholder={labels.search}
        aria-label={labels.search}
        aria-expanded={isShown}
        aria-controls={id}
        aria-activedescendant={isShown && listed.length ? `${id}-${active}` : undefined}
        value={query}
        onInput={event => {
          setQuery(event.currentTarget.value);
          setActive(0);
          setOpen(true);
        }}
        onClick={() => setOpen(true)}
        onBlur={() => setOpen(false)}
        onKeyDown={onKeyDown}
      />
      {isShown && (
        // Pressing the mouse here must not blur the input, which would close the list.
        <div class="gw-matches" onMouseDown={event => event.preventDefault()}>
          <ul id={id} role="listbox" aria-label={labels.searchResults}>
            {listed.map((match, index) => (
              <li
                id={`${id}-${index}`}
                role="option"
                aria-selected={index === active}
                onClick={() => choose(match)}
              >
                <span class="gw-match-kind">
                  {labels.kinds[match.isModule ? 'group' : match.kind]}
                </span>{' '}
                {match.title} <span class="gw-muted">{match.context}</span>
              </li>
            ))}
          </ul>
          {!matches.length && <p role="status">{labels.noMatches}</p>}
          {matches.length > listed.length && (
            <p>{labels.moreMatches(matches.length - listed.length)}</p>
          )}
          {leftOut && <p>{labels.notSearched(leftOut)}</p>}
        </div>
      )}
    </div>
  );
}
